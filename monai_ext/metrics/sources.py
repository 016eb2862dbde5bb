"""Reading of a case's masks from any supported layout, as one label map on a requested voxel grid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine, from_matvec

from monai_ext.datasets.named_segments import identify_segments, merge_segments, open_named_segments
from monai_ext.datasets.schemes import SCHEMES, LabelScheme, read_scheme, select_organ_masks
from monai_ext.errors import InputError
from monai_ext.io.files import require_content
from monai_ext.io.labels import has_orientation, read_label_map, resample_labels
from monai_ext.io.masks import read_mask_organs
from monai_ext.io.segments import SegmentFile
from monai_ext.io.volume import Volume, iterate_slabs, validate_spatial_shape
from monai_ext.metrics.pairing import find_organ_files
from monai_ext.organs import normalize_organ_name

# The axis order of BTCV's label maps without orientation. It affects only the position of an ROI.
ASSUMED_ORIENTATION = "LAS"


@dataclass(frozen=True)
class MaskSource:
    """A label map, a segment file, or a directory with one file per organ."""

    path: Path
    scheme: LabelScheme
    scheme_origin: str  # where `scheme` came from, for messages
    scheme_flag: str  # the command-line flag that overrides `scheme`
    has_segments: bool = False
    unknown_segments: tuple[str, ...] = ()

    @property
    def may_overlap(self) -> bool:
        """Whether organs can share voxels, in which case each must be read separately."""
        return self.has_segments or self.path.is_dir()

    def read(self, organs: Sequence[str], like: Volume | None = None) -> Volume:
        """Read a uint8 label map in which id n is `organs[n - 1]`. Segments are rasterized on `like`."""
        if self.has_segments and (file := _open_segments(self.path, self.path.stat().st_mtime_ns)):
            if like is not None and not has_orientation(like):
                raise InputError(
                    f"{self.path}: uses patient coordinates, but its counterpart specifies no orientation. "
                    "Save the counterpart with the scan's geometry."
                )
            grid, ids = like or file.build_native_grid(), self.scheme.ids
            segments = {n: (file, ids[organ]) for n, organ in enumerate(organs, 1) if organ in ids}
            return Volume(merge_segments(segments, grid), grid.affine)
        return self._read_label_map(organs) if self.path.is_file() else self._read_organ_files(organs)

    def _read_organ_files(self, organs: Sequence[str]) -> Volume:
        files = find_organ_files(self.path)
        requested = [
            (n, path) for n, organ in enumerate(organs, 1) for path in select_organ_masks(organ, files)
        ]
        # A file may be cropped to its organ, so the grid must come from a requested file.
        grid_path = requested[0][1] if requested else next(iter(files.values()))
        grid = read_label_map(grid_path, ASSUMED_ORIENTATION)
        merged = np.zeros_like(grid.array, np.uint8)
        for label_id, path in requested:
            mask = grid if path == grid_path else read_label_map(path, ASSUMED_ORIENTATION)
            merged[align_labels(mask, grid, path) != 0] = label_id
        return replace(grid, array=merged)

    def _read_label_map(self, organs: Sequence[str]) -> Volume:
        labels = read_label_map(self.path, ASSUMED_ORIENTATION)
        # Remapping in place halves the memory of a whole-body label map.
        remapped = labels.array if labels.array.dtype == np.uint8 else np.zeros_like(labels.array, np.uint8)
        new_ids = {old: n for n, organ in enumerate(organs, 1) for old in self.scheme.ids.get(organ, ())}
        for index in iterate_slabs(remapped.shape):
            # Files are in Fortran order and boolean indexing iterates in C order, hence the transpose.
            slab = labels.array[index].T
            foreground = slab != 0
            values = slab[foreground]
            present = np.unique(values)
            if self.scheme.allowed_ids and (unknown := set(present.tolist()) - set(self.scheme.allowed_ids)):
                raise InputError(
                    f"{self.path}: contains label id {max(unknown)}, which is not in {self.scheme_origin}. "
                    f"Set {self.scheme_flag} to one of {', '.join(SCHEMES)}, a dataset.json, "
                    "or a mapping such as liver=1,spleen=2."
                )
            lookup = np.array([new_ids.get(old, 0) for old in present.tolist()], np.uint8)
            remapped[index].T[foreground] = lookup[np.searchsorted(present, values)]
        return replace(labels, array=remapped)


@dataclass(frozen=True, kw_only=True)
class _CachedLabelMap(MaskSource):
    """A label map that was read once for `organs`, and is then queried for one organ at a time."""

    labels: Volume
    organs: Sequence[str]

    def read(self, organs: Sequence[str], like: Volume | None = None) -> Volume:
        (organ,) = organs
        return replace(self.labels, array=(self.labels.array == self.organs.index(organ) + 1).view(np.uint8))


@dataclass(frozen=True)
class AlignedPair:
    """A prediction and its reference on the reference's voxel grid, with the label id of each organ."""

    prediction: np.ndarray | None
    reference: Volume
    label_ids: dict[str, int]
    has_orientation: bool = True


def open_mask_source(path: Path, scheme_name: str | None, dataset_json: Path | None, flag: str) -> MaskSource:
    """Determine the label scheme of the masks at `path`.

    The precedence is: segment names, `scheme_name`, organ names in the header, `dataset_json`, "paper".
    `flag` is the command-line flag that sets `scheme_name`.
    """
    if path.is_dir():
        ids = {organ: [1] for organ in find_organ_files(path)}
        return MaskSource(path, LabelScheme(ids), "the file names", flag)
    scheme = read_scheme(scheme_name) if scheme_name else None
    require_content(path)
    if (file := _open_segments(path, path.stat().st_mtime_ns)) and (
        naming := identify_segments(file, scheme)
    ):
        # An empty segment counts as not annotated.
        ids = {organ: ids for organ, ids in naming.numbers.items() if any(map(file.has_content, ids))}
        return MaskSource(path, LabelScheme(ids), "the segments' names", flag, True, tuple(naming.unknown))
    if scheme:
        return MaskSource(path, _drop_absent_optional_organs(scheme, path), f"the scheme {scheme_name}", flag)
    if names := read_mask_organs(path):
        ids = {normalize_organ_name(name): [label_id] for label_id, name in enumerate(names, 1) if name}
        return MaskSource(path, LabelScheme(ids, list(range(1, len(names) + 1))), "the masks' headers", flag)
    if dataset_json:
        return MaskSource(path, read_scheme(dataset_json), str(dataset_json), flag)
    # With all fourteen ids as the default, BTCV's or FLARE's different ids would be accepted silently.
    return MaskSource(path, SCHEMES["paper"], "the default scheme (paper, ids 1 to 8)", flag)


def align_labels(labels: Volume, like: Volume, path: Path) -> np.ndarray:
    """Resample `labels`, read from `path`, to the grid of `like`. Without orientations, grids must match."""
    if not (has_orientation(labels) and has_orientation(like)):
        if labels.array.shape != like.array.shape or not np.allclose(labels.spacing, like.spacing, rtol=1e-3):
            raise InputError(
                f"{path}: differs from its counterpart in size ({labels.array.shape} and {like.array.shape}) "
                "or spacing, and one of them specifies no orientation. Save both with the scan's geometry."
            )
        return labels.array
    try:
        return resample_labels(labels, like)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def read_aligned_pairs(
    prediction: MaskSource | None, reference: MaskSource, organs: Sequence[str]
) -> Iterator[AlignedPair]:
    """Yield one pair for all `organs`, or one pair per organ if organs can overlap."""
    groups = [organs]
    if any(source and _can_overlap(source, organs) for source in (prediction, reference)):
        groups = [[organ] for organ in organs]
        prediction, reference = (
            prediction and _cache_source(prediction, organs),
            _cache_source(reference, organs),
        )
    for group in groups:
        label_ids = {organ: label_id for label_id, organ in enumerate(group, 1)}
        if prediction is None:
            yield AlignedPair(None, reference.read(group), label_ids)
            continue
        mask, target = _read_pair(prediction, reference, group)
        if both_oriented := has_orientation(mask) and has_orientation(target):
            target = _pad_to_cover(target, mask, reference.path)
        aligned = align_labels(mask, target, prediction.path)
        target = target if has_orientation(target) else replace(mask, array=target.array)
        yield AlignedPair(aligned, target, label_ids, both_oriented)


@lru_cache(maxsize=2)
def _open_segments(path: Path, mtime_ns: int) -> SegmentFile | None:
    """Open a segment file once, although each of its organs is read separately."""
    return open_named_segments(path)


def _drop_absent_optional_organs(scheme: LabelScheme, path: Path) -> LabelScheme:
    """Remove the organs that `scheme` annotates in some cases only, and that the mask at `path` lacks."""
    if not scheme.optional_organs:
        return scheme
    labels = read_label_map(path, ASSUMED_ORIENTATION).array
    present = set(np.unique(labels.T[labels.T != 0]).tolist())
    absent = [organ for organ in scheme.optional_organs if present.isdisjoint(scheme.ids[organ])]
    return replace(scheme, ids={organ: ids for organ, ids in scheme.ids.items() if organ not in absent})


def _read_pair(prediction: MaskSource, reference: MaskSource, organs: Sequence[str]) -> tuple[Volume, Volume]:
    """Read both masks. Segments are rasterized on the other mask's grid, padded to contain them."""
    if reference.has_segments and not prediction.has_segments:
        mask = prediction.read(organs)
        grid = _pad_to_cover(mask, reference.read([]), reference.path) if has_orientation(mask) else mask
        return mask, reference.read(organs, like=grid)
    target = reference.read(organs)
    if prediction.has_segments and has_orientation(target):
        target = _pad_to_cover(target, prediction.read([]), reference.path)
    return prediction.read(organs, like=target), target


def _cache_source(source: MaskSource, organs: Sequence[str]) -> MaskSource:
    if _can_overlap(source, organs):
        return source
    return _CachedLabelMap(**vars(source), labels=source.read(organs), organs=organs)


def _can_overlap(source: MaskSource, organs: Sequence[str]) -> bool:
    ids = [label_id for organ in organs for label_id in source.scheme.ids.get(organ, ())]
    return source.may_overlap or len(set(ids)) < len(ids)


def _pad_to_cover(labels: Volume, other: Volume, path: Path) -> Volume:
    """Pad `labels` to the field of view of `other`, because editors crop labels to their bounding box."""
    bounds = [(0, size - 1) for size in other.array.shape]
    corners = apply_affine(np.linalg.solve(labels.affine, other.affine), list(product(*bounds)))
    first, last = np.rint([corners.min(axis=0), corners.max(axis=0)]).astype(int)
    shape = np.array(labels.array.shape)
    before, after = np.maximum(-first, 0), np.maximum(last + 1 - shape, 0)
    # Disjoint grids are not padded, so that `align_labels` rejects them.
    if not (before.any() or after.any()) or (last < 0).any() or (first >= shape).any():
        return labels
    validate_spatial_shape(
        (before + shape + after).tolist(), f"{path}, padded to its prediction's field of view"
    )
    padded = np.pad(labels.array, np.stack([before, after], axis=1))
    return Volume(padded, labels.affine @ from_matvec(np.eye(3), -before))
