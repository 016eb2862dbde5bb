"""The interface of segment files, and the rasterization of segments that are defined on parallel planes."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monai_ext.errors import InputError
from monai_ext.io.dicom.geometry import (
    compute_local_spacing,
    find_uniform_runs,
    find_unique_positions,
    get_position_tolerance,
)
from monai_ext.io.labels import resample_labels
from monai_ext.io.volume import LPS_TO_RAS, Volume, validate_spatial_shape

# Planes farther apart than this belong to separate structures, even if they are evenly spaced.
MAX_SLICE_THICKNESS_MM = 10.5
MIN_PARALLEL_COSINE = np.cos(np.radians(0.5))
# Assigns a voxel center halfway between two planes to the same one regardless of rounding.
TIE_BREAK_MM = 0.01


@dataclass(frozen=True)
class Segment:
    """One structure in a segment file.

    Attributes:
        number: identifies it within the file.
        code_meaning: its terminology code as text, with any laterality, such as "Kidney Left".
        value: its label id, if the file is also a plain label map.
    """

    number: int
    name: str
    code_meaning: str = ""
    code: str = ""
    value: int | None = None


class SegmentFile(ABC):
    """A file of named segments. Opening it reads the names; voxels are read on first use."""

    path: Path
    segments: list[Segment]

    @abstractmethod
    def build_native_grid(self) -> Volume:
        """Return a zero-filled grid that contains all segments, for use when the scan is unavailable."""

    @abstractmethod
    def has_content(self, number: int) -> bool:
        """Return whether a segment has any voxel or contour."""

    @abstractmethod
    def rasterize(self, numbers: Sequence[int], like: Volume) -> np.ndarray:
        """Return the union of the segments `numbers` as a boolean mask on the grid of `like`."""


class CrossSection(NamedTuple):
    """A DICOM frame or a contour's points, of segment `number`, in the plane through `point` (LPS)."""

    number: int
    point: np.ndarray
    content: Any


class PlanarSegmentFile(SegmentFile):
    """Segments on parallel planes. A voxel takes the nearest plane's labels, if within that slice."""

    sections: list[CrossSection]
    normal: np.ndarray
    header_spacing: float | None = None
    # The number of sections on each referenced image, by its SOP instance UID and frame index.
    image_counts: dict[tuple[str, int | None], int]
    series_uids: set[str]
    frame_of_reference: str

    @abstractmethod
    def rasterize_slice(
        self, sections: list[CrossSection], affine: np.ndarray, shape: tuple[int, ...]
    ) -> np.ndarray:
        """Rasterize one segment's sections in one plane, on the slice whose indices `affine` maps to LPS."""

    @abstractmethod
    def compute_slice_geometry(self) -> tuple[np.ndarray, tuple[int, int]]:
        """Return the LPS affine and the shape of a 1 mm thick slice whose extent covers every section."""

    def build_native_grid(self) -> Volume:
        if not self.sections:
            return Volume(np.zeros((1, 1, 1), np.uint8), np.eye(4))
        affine, slice_shape = self.compute_slice_geometry()
        gaps = np.diff(self._plane_positions)
        steps: list = [gaps[run].mean() for run in find_uniform_runs(gaps)] or [
            self.header_spacing or np.inf,
            *gaps,
        ]
        step = min(*steps, MAX_SLICE_THICKNESS_MM) if np.isfinite(min(steps)) else 1.0
        affine[:3, 3] += affine[:3, 2] * (self._plane_positions[0] - self.normal @ affine[:3, 3])
        affine[:3, 2] *= step
        shape = (*slice_shape, round(np.ptp(self._plane_positions) / step) + 1)
        validate_spatial_shape([max(size, 2) for size in shape], self.path)
        return Volume(np.broadcast_to(np.uint8(0), shape), LPS_TO_RAS @ affine)

    def rasterize(self, numbers: Sequence[int], like: Volume) -> np.ndarray:
        mask = np.zeros_like(like.array, bool)
        if not any(section.number in numbers for section in self.sections):
            return mask
        lps_affine = LPS_TO_RAS @ like.affine
        slice_normals = np.linalg.inv(lps_affine[:3, :3])  # one row per array axis
        cosines = np.abs(slice_normals @ self.normal) / np.linalg.norm(slice_normals, axis=1)
        if cosines.max() < MIN_PARALLEL_COSINE:
            grid = self.build_native_grid()
            return resample_labels(
                Volume(self.rasterize(numbers, grid).view(np.uint8), grid.affine), like
            ).view(bool)
        order = np.roll([0, 1, 2], 2 - cosines.argmax())
        self._fill_slices(mask.transpose(order), lps_affine[:, [*order, 3]], numbers)
        return mask

    def _fill_slices(self, mask: np.ndarray, affine: np.ndarray, numbers: Sequence[int]) -> None:
        """Rasterize into `mask`, whose slices along the last axis are parallel to the planes."""
        groups: dict[tuple[int, int], list[CrossSection]] = defaultdict(list)
        for section in self.sections:
            if section.number in numbers:
                plane = int(np.searchsorted(self._plane_positions, self.normal @ section.point + 1e-6)) - 1
                groups[plane, section.number].append(section)
        step = float(self.normal @ affine[:3, 2])
        center = affine @ [mask.shape[0] / 2, mask.shape[1] / 2, 0, 1]
        positions = self.normal @ center[:3] + step * np.arange(mask.shape[2]) + TIE_BREAK_MM
        starts, stops = self._compute_slice_bounds(abs(step))
        if positions.max() < starts[0] or positions.min() >= stops[-1]:
            raise InputError(
                f"{self.path}: lies outside the scan in patient coordinates. Check that they belong together."
            )
        for (plane, _), sections in groups.items():
            for k in np.flatnonzero((positions >= starts[plane]) & (positions < stops[plane])):
                # Project the slice onto the plane along the grid's third axis, which gantry tilt shears.
                offset_mm = self._plane_positions[plane] - positions[k] + TIE_BREAK_MM
                slice_affine = affine.copy()
                slice_affine[:, 3] += affine[:, 2] * (k + offset_mm / step)
                mask[:, :, k] |= self.rasterize_slice(sections, slice_affine, mask.shape[:2])

    @cached_property
    def _plane_positions(self) -> np.ndarray:
        return find_unique_positions(np.array([self.normal @ section.point for section in self.sections]))

    def _compute_slice_bounds(self, grid_step: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions along the normal at which each plane's slice starts and stops.

        Files omit empty planes, so a gap is filled only if it matches the local spacing.
        """
        gaps = np.diff(self._plane_positions)
        spacing = compute_local_spacing(gaps)
        # With too few planes for an estimate, use the header's spacing if it fits them, or else the grid's.
        default_spacing = grid_step
        if (
            (specified := self.header_spacing)
            and len(gaps)
            and abs(gaps.min() - specified) <= get_position_tolerance(specified)
        ):
            default_spacing = specified
        spacing[spacing == 0] = default_spacing
        is_filled = (gaps < 1.5 * spacing) & (gaps <= max(MAX_SLICE_THICKNESS_MM, 1.5 * grid_step))
        half_gaps = np.where(is_filled, gaps / 2, np.nan)
        below, above = np.append(np.nan, half_gaps), np.append(half_gaps, np.nan)
        # The first and last slices of a structure are symmetric about their planes.
        fallback = np.nan_to_num(np.fmax(below, above), nan=default_spacing / 2)
        return (
            self._plane_positions - np.where(np.isnan(below), fallback, below),
            self._plane_positions + np.where(np.isnan(above), fallback, above),
        )
