"""Segmentation results: measurements, quality control, output files and the results directory."""

from monai_ext.exports import make_lazy_getattr

_MODULES = {
    "Outputs": "outputs",
    "QualityControld": "transforms",
    "Segmentation": "segmentation",
    "measure_files": "measuring",
}
__all__ = list(_MODULES)
__getattr__ = make_lazy_getattr(__name__, _MODULES)
