"""Read and write scans, label maps, masks and tables. This package imports neither torch nor MONAI."""

from monai_ext.exports import make_lazy_getattr

_MODULES = {
    "Volume": "volume",
    "read_mask_organs": "masks",
    "read_scan": "scans",
    "write_dicom_seg": "dicom_export",
}
__all__ = list(_MODULES)
__getattr__ = make_lazy_getattr(__name__, _MODULES)
