"""Conversion of a `Volume` to the image types that `Segmenter` accepts.

If `like` has the target type, the result takes its shape and geometry. Those can differ from the volume's by
singleton dimensions, the unit of length or the world coordinate system.
"""

from typing import Any

import nibabel as nib
import torch
from monai.data import MetaTensor

from monai_ext.io.masks import build_geometry_header
from monai_ext.io.volume import Volume


def convert_to_nibabel(volume: Volume, like: Any = None) -> nib.Nifti1Image:
    header = build_geometry_header(volume)
    header.set_data_dtype(volume.array.dtype)
    image_class = nib.Nifti2Image if isinstance(header, nib.Nifti2Header) else nib.Nifti1Image
    if isinstance(like, nib.spatialimages.SpatialImage):
        return image_class(volume.array.reshape(like.shape).copy("F"), like.affine, header)
    return image_class(volume.array.copy("F"), header.get_best_affine(), header)


def convert_to_sitk(volume: Volume, like: Any = None) -> Any:
    import SimpleITK as sitk  # A slow import.

    from monai_ext.io.itk_images import build_itk_image

    if not isinstance(like, sitk.Image):
        return build_itk_image(volume)
    image = sitk.GetImageFromArray(volume.array.reshape(like.GetSize()).T, isVector=False)
    image.CopyInformation(like)
    return image


def convert_to_meta_tensor(volume: Volume, like: Any = None) -> MetaTensor:
    voxels = torch.from_numpy(volume.array.copy())
    if not isinstance(like, MetaTensor):
        return MetaTensor(voxels[None], affine=torch.tensor(volume.affine))
    # The meta and the applied operations let `Invertd` and `SaveImage` treat the result as they do `like`.
    return MetaTensor(voxels.reshape(like.shape).to(like.device)).copy_meta_from(like)
