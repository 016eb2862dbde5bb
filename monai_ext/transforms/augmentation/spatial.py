"""Random rotations, elastic deformations and fields of view. All act on points in RAS millimeters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from nibabel.affines import apply_affine
from numpy.random import RandomState
from scipy.spatial.transform import Rotation
from torch import Tensor

from monai_ext.devices import to_device_tensor
from monai_ext.transforms.resample import interpolate_linear

# Control points per axis, and their maximum displacement in mm: a larger one would fold the tissue.
ELASTIC_SCALES = ((4, 23.0), (8, 11.0))
ELASTIC_STRENGTH_RANGE = (0.2, 1.0)
# Displacements are smooth, so they are computed at this size and upsampled.
FIELD_SIZE = 32

ORGAN_DEFORMATION_PROB = 0.4
ORGAN_SHIFT_STD_MM = 5.0
# An organ's deformation decays over this many of its standard deviations, plus a margin.
RADIUS_STDS, RADIUS_MARGIN_MM = 1.5, 8.0
# Typical displacement of an organ's surface, and the limit on the log scale factor for small organs.
SURFACE_SHIFT_MM, MAX_LOG_SCALE = 8.0, 0.35
# Standard deviation of the per-axis scale, relative to that of the isotropic scale.
ANISOTROPY = 0.7
# A collapsed or distended gallbladder: its width is divided by exp of a value in this range.
GALLBLADDER_SCALING_PROB, GALLBLADDER_LOG_SHRINK_RANGE = 0.2, (-0.6, 0.9)

# Extent of a short scan above and below a given point.
SCAN_MARGIN_RANGE_MM = (10.0, 50.0)
# Radius of a narrow reconstruction circle, and the maximum offset of its center from that point.
NARROW_RADIUS_RANGE_MM, MAX_NARROW_OFFSET_MM = (85.0, 140.0), 50.0


def sample_rotation(std_degrees: Sequence[float] | np.ndarray, rng: RandomState) -> np.ndarray:
    """Sample a 3x3 rotation matrix from normally distributed Euler angles."""
    return Rotation.from_euler("xyz", rng.normal(0, std_degrees), degrees=True).as_matrix()


@dataclass(frozen=True)
class FieldOfView:
    """A cylinder along the superior axis, which simulates a partial scan. The default is unbounded."""

    x: float = 0.0
    y: float = 0.0
    radius: float = np.inf
    bottom: float = -np.inf
    top: float = np.inf

    @classmethod
    def sample_around(cls, point: np.ndarray, rng: RandomState) -> "FieldOfView":
        """Sample a chest scan, a lower abdomen, a thin slab or a narrow circle that contains `point`."""
        x, y, z = point.tolist()
        bottom, top = z - rng.uniform(*SCAN_MARGIN_RANGE_MM), z + rng.uniform(*SCAN_MARGIN_RANGE_MM)
        dx, dy = rng.uniform(-MAX_NARROW_OFFSET_MM, MAX_NARROW_OFFSET_MM, 2).tolist()
        narrow = cls(x + dx, y + dy, rng.uniform(*NARROW_RADIUS_RANGE_MM))
        return [cls(bottom=bottom), cls(top=top), cls(bottom=bottom, top=top), narrow][rng.randint(4)]

    def contains(self, points: Tensor) -> Tensor:
        x, y, z = points.unbind(-1)
        return ((x - self.x).hypot(y - self.y) <= self.radius) & (z >= self.bottom) & (z <= self.top)


class Ellipsoid(NamedTuple):
    """An organ's centroid, its principal axes as columns, and its standard deviation along each."""

    center: np.ndarray
    axes: np.ndarray
    stds: np.ndarray


def fit_organ_ellipsoids(
    label_map: np.ndarray, affine: np.ndarray, label_ids: Mapping[str, int]
) -> dict[str, Ellipsoid]:
    """Fit an ellipsoid to each organ of `label_ids` that is present in `label_map`."""
    indices, values, ellipsoids = np.argwhere(label_map), label_map[label_map > 0], {}
    for organ, label_id in label_ids.items():
        if len(points := apply_affine(affine, indices[values == label_id])):
            variances, axes = np.linalg.eigh(np.cov(points.T, bias=True))
            ellipsoids[organ] = Ellipsoid(points.mean(axis=0), axes, np.sqrt(variances.clip(0)))
    return ellipsoids


def deform_points(
    points: Tensor, organs: Mapping[str, Ellipsoid], rng: RandomState, relative_size: np.ndarray
) -> Tensor:
    """Apply a global elastic deformation, then scale and shift single organs.

    Args:
        points: sampling grid of shape (i, j, k, 3).
        organs: ellipsoids by organ name.
        rng: the random number generator.
        relative_size: the grid's extent divided by the ROI's, per axis. It scales the control point count.
    """
    coarse = interpolate_linear(points.movedim(-1, 0)[None], [FIELD_SIZE] * 3)
    deformed = coarse.clone()
    for control_count, max_shift in ELASTIC_SCALES:
        counts = np.ceil(control_count * relative_size).astype(int)
        shifts = rng.uniform(-max_shift, max_shift, (1, 3, *counts)) * rng.uniform(*ELASTIC_STRENGTH_RANGE)
        deformed += interpolate_linear(to_device_tensor(points, shifts), [FIELD_SIZE] * 3)
    for name, organ in organs.items():
        is_extreme = name == "gallbladder" and rng.rand() < GALLBLADDER_SCALING_PROB
        if is_extreme or rng.rand() < ORGAN_DEFORMATION_PROB:
            deformed += _sample_organ_field(deformed.movedim(1, -1), organ, is_extreme, rng).movedim(-1, 1)
    return points + interpolate_linear(deformed - coarse, list(points.shape[:3]))[0].movedim(0, -1)


def _sample_organ_field(points: Tensor, organ: Ellipsoid, is_extreme: bool, rng: RandomState) -> Tensor:
    """Sample a scaling along the organ's principal axes and a shift, with a Gaussian falloff."""
    radius = RADIUS_STDS * organ.stds + RADIUS_MARGIN_MM
    # A gallbladder may halve or double in width; a liver may not.
    log_scale_std = np.minimum(MAX_LOG_SCALE, SURFACE_SHIFT_MM / radius)
    strain = np.expm1(log_scale_std * (rng.normal() + rng.normal(0, ANISOTROPY, 3)).clip(-2, 2))
    if is_extreme:
        strain = np.full(3, np.expm1(rng.uniform(*GALLBLADDER_LOG_SHRINK_RANGE)))
    # One transfer to the device for all six rows of parameters.
    rows = np.vstack([organ.center, radius, strain, rng.normal(0, ORGAN_SHIFT_STD_MM, 3), organ.axes])
    parameters = to_device_tensor(points, rows)
    (center, radii, strains, shift), axes = parameters[:4], parameters[4:]
    local = (points - center) @ axes
    falloff = (local / radii).square().sum(-1, keepdim=True).mul(-0.5).exp()
    return (falloff * torch.addcmul(shift, local, strains)) @ axes.T
