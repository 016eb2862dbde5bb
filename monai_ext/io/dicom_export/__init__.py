"""Export of masks as DICOM objects that reference their source series. Requires the `dicom` extra."""

from monai_ext.io.dicom_export.base import require_dicom_extra
from monai_ext.io.dicom_export.rtstruct import write_rtstruct
from monai_ext.io.dicom_export.seg import write_dicom_seg

__all__ = ["require_dicom_extra", "write_dicom_seg", "write_rtstruct"]
