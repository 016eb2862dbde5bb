"""MONAI dictionary transforms from scans to network inputs, and from probabilities to masks, in RAS mm."""

from monai_ext.exports import make_lazy_getattr

_MODULES = {
    "AddTargetsd": "targets",
    "CompactCased": "crop",
    "CropResampled": "crop",
    "IndexClassesd": "augmentation.patches",
    "RandChannelIntensityd": "augmentation.patches",
    "RandCTIntensityd": "augmentation.intensity",
    "RandComposed": "augmentation.compose",
    "RandCropResampled": "augmentation.crop",
    "RandLocalizerCropd": "augmentation.localizer_crop",
    "RandPatchd": "augmentation.patches",
    "ReadCased": "io",
    "ReadScand": "io",
    "RestoreMaskd": "post",
    "WindowScand": "io",
}
__all__ = list(_MODULES)
__getattr__ = make_lazy_getattr(__name__, _MODULES)
