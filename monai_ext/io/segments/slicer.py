"""3D Slicer's segmentations: NRRD files whose header gives each segment a name, a layer and a value."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.errors import InputError
from monai_ext.io.labels import resample_labels
from monai_ext.io.masks import get_organ_color
from monai_ext.io.segments.base import Segment, SegmentFile
from monai_ext.io.volume import LPS_TO_RAS, Volume, check_affine, validate_spatial_shape

MARKER_FIELD = "monai_ext_segmentation"
TERMINOLOGY = "Segmentation category and type - DICOM master list"
CATEGORY = "SCT^123037004^Anatomical Structure"


class SegNrrdFile(SegmentFile):
    """A .seg.nrrd file. Overlapping segments are in different layers, and the grid may be cropped."""

    def __init__(self, path: Path, reader: Any) -> None:
        self.path, self._shape = path, reader.GetSize()
        fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
        layer_count = reader.GetNumberOfComponents()
        self.segments: list[Segment] = []
        self._layers_and_values: dict[int, tuple[int, int | None]] = {}
        for n in takewhile(lambda n: f"Segment{n}_Name" in fields, count()):
            # Before Slicer 4.11, every segment had its own layer and no label value.
            layer, value = int(fields.get(f"Segment{n}_Layer", n)), fields.get(f"Segment{n}_LabelValue")
            if not 0 <= layer < layer_count:
                raise ValueError(f"layer {layer} of {layer_count} does not exist")
            self._layers_and_values[n] = layer, None if value is None else int(value)
            terminology = _parse_terminology(fields.get(f"Segment{n}_Tags", ""))
            label_id = self._layers_and_values[n][1] if layer_count == 1 else None
            self.segments.append(Segment(n, fields[f"Segment{n}_Name"], *terminology, label_id))
        # A segment may be one voxel thick.
        validate_spatial_shape([max(size, 2) for size in self._shape], path)
        self._affine = np.eye(4)
        self._affine[:3, :3] = np.reshape(reader.GetDirection(), (3, 3)) * reader.GetSpacing()
        self._affine[:3, 3] = reader.GetOrigin()
        check_affine(self._affine, self._shape, path)

    def build_native_grid(self) -> Volume:
        return Volume(np.broadcast_to(np.uint8(0), self._shape), LPS_TO_RAS @ self._affine)

    def has_content(self, number: int) -> bool:
        return bool(self._get_native_mask(number).any())

    def rasterize(self, numbers: Sequence[int], like: Volume) -> np.ndarray:
        mask = np.zeros(self._shape, bool, order="F")
        for number in numbers:
            mask |= self._get_native_mask(number)
        if not mask.any():  # Slicer gives an empty segmentation an arbitrary grid.
            return np.zeros_like(like.array, bool)
        labels = Volume(mask.view(np.uint8), LPS_TO_RAS @ self._affine)
        try:
            return resample_labels(labels, like).view(bool)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from error

    def _get_native_mask(self, number: int) -> np.ndarray:
        layer, value = self._layers_and_values[number]
        return self._layers[layer] != 0 if value is None else self._layers[layer] == value

    @cached_property
    def _layers(self) -> np.ndarray:
        import SimpleITK as sitk

        with _open_reader(self.path) as reader:
            voxels = sitk.GetArrayFromImage(reader.Execute())
        return voxels.reshape(*voxels.shape[:3], -1).T


def open_seg_nrrd(path: Path) -> SegNrrdFile | None:
    """Open a Slicer segmentation. Return None for an NRRD file that names no segments."""
    with _open_reader(path) as reader:
        return SegNrrdFile(path, reader) if reader.HasMetaDataKey("Segment0_Name") else None


@contextmanager
def _open_reader(path: Path) -> Iterator[Any]:
    """Call `open_itk_reader`, converting errors in the block to InputError."""
    from monai_ext.io.itk_images import open_itk_reader

    try:
        with open_itk_reader(path) as reader:
            yield reader
    except (RuntimeError, ValueError, FileNotFoundError) as error:
        raise InputError(
            f"{path}: is truncated, damaged or not the NRRD file its name says. Save it again."
        ) from error


def _parse_terminology(tags: str) -> tuple[str, str]:
    """Return the code meaning and value in "TerminologyEntry:list~category~type~side~...|"."""
    code = r"[^~^|]*\^([^~^|]*)\^([^~|]*)"
    entry = re.search(rf"TerminologyEntry:[^~|]*~[^~|]*~{code}~{code}", tags)
    return (f"{entry[2]} {entry[4]}".strip(), entry[1]) if entry else ("", "")


def write_seg_nrrd(mask: Volume, path: str | Path, organs: Sequence[str]) -> None:
    """Write a segmentation that Slicer opens with names, colors and codes. Id n is `organs[n - 1]`."""
    from monai_ext.io.itk_images import build_itk_image, write_nrrd

    image = build_itk_image(Volume(np.asarray(mask.array, np.uint8), mask.affine))
    fields = {
        MARKER_FIELD: "1",
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    segments = [(label_id, name) for label_id, name in enumerate(organs, 1) if name]
    for index, (label_id, name) in enumerate(segments):
        segment_fields = {
            "ID": f"Segment_{label_id}",
            "Name": name,
            "NameAutoGenerated": 0,
            "Color": " ".join(f"{part / 255:.6g}" for part in get_organ_color(name)),
            "ColorAutoGenerated": 0,
            "Layer": 0,
            "LabelValue": label_id,
            "Extent": " ".join(f"0 {size - 1}" for size in mask.array.shape),
            "Tags": f"TerminologyEntry:{_format_terminology(name)}|",
        }
        fields |= {f"Segment{index}_{key}": str(value) for key, value in segment_fields.items()}
    for key, value in fields.items():
        image.SetMetaData(key, value)
    write_nrrd(image, Path(path))


def _format_terminology(name: str) -> str:
    from monai_ext.io.dicom_export.base import get_organ_code

    organ, side = (
        "^^" if code is None else f"{code.scheme_designator}^{code.value}^{code.meaning}"
        for code in get_organ_code(name)
    )
    return f"{TERMINOLOGY}~{CATEGORY}~{organ}~{side}~Anatomic codes - DICOM master list~^^~^^"
