"""Generated abdominal CT with exact labels, for trying and testing the pipeline without data."""

import json
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from monai_ext.errors import InputError
from monai_ext.io.json_file import read_json_object
from monai_ext.io.masks import write_mask
from monai_ext.io.safe_write import write_atomically
from monai_ext.io.volume import Volume
from monai_ext.organs import ORGANS

SPACING_MM = (4.0, 4.4, 5.0)
_FIELD_OF_VIEW_MM = (384, 300)
_CAVITY = ("cavity", "lung", "heart", "bowel")
_VISCERA = (*_CAVITY, "liver", "spleen", "stomach", "pancreas")

# The center (x, y, z) and three radii, in RAS millimeters from the body's axis at the level of the pancreas.
type Ellipsoid = tuple[float, float, float, float, float, float]


@dataclass(frozen=True)
class Structure:
    """The volume that an ellipsoid sweeps along `path`.

    `variability` scales the variation of its position and size between patients. If `within` is given, it
    overwrites only those structures.
    """

    name: str
    hu: float
    path: tuple[Ellipsoid, ...]
    variability: float = 1.0
    within: tuple[str, ...] = ()


def _build_pair(name: str, hu: float, path: tuple[Ellipsoid, ...], within: str) -> list[Structure]:
    mirrored = tuple((-x, y, z, a, b, c) for x, y, z, a, b, c in path)
    return [Structure(name, hu, side, 0.4, (within,)) for side in (path, mirrored)]


def _build_trunk(name: str, hu: float, half_width: float, half_depth: float) -> Structure:
    levels = ((-420, 1.0), (-200, 1.0), (-90, 0.95), (30, 1.0), (140, 0.98), (420, 0.9))
    path = tuple((0, 0, z, half_width * scale, half_depth * scale, 90) for z, scale in levels)
    return Structure(name, hu, path, variability=0)


# A schematic adult trunk in portal venous phase. Later structures overwrite earlier ones, so neighbors touch.
ANATOMY = (
    _build_trunk("fat", -100, 166, 124),
    _build_trunk("muscle", 50, 152, 110),
    _build_trunk("cavity", -90, 139, 98),
    *_build_pair("lung", -820, ((72, -12, 140, 72, 92, 88), (62, -8, 270, 58, 76, 70)), "cavity"),
    Structure("heart", 150, ((-34, 38, 132, 46, 40, 34), (2, 22, 172, 44, 40, 44)), 0.6, _CAVITY),
    Structure("bowel", 45, ((96, 8, -190, 26, 26, 26), (92, 30, -90, 22, 22, 22), (0, 70, -78, 20, 18, 20),
                            (-98, 30, -40, 20, 20, 20), (-104, -16, -210, 15, 15, 15)), 1.5, _CAVITY),
    Structure("bowel", 90, ((-56, 22, -50, 13, 13, 13), (-72, 44, -100, 14, 14, 14),
                            (38, 52, -124, 13, 13, 13),
                            (-58, 20, -156, 14, 14, 14), (44, 34, -196, 13, 13, 13)), 2, _CAVITY),
    Structure("bladder", 10, ((0, 36, -262, 42, 38, 36),), 1, _CAVITY),
    Structure("liver", 110, ((104, -4, -12, 32, 52, 52), (76, 2, 50, 64, 82, 62), (20, 48, 62, 46, 38, 40),
                             (-44, 58, 76, 30, 20, 16)), 0.8, _CAVITY),
    Structure("spleen", 118, ((-76, -52, 66, 32, 26, 30), (-104, -34, 38, 26, 42, 42),
                              (-118, -8, 2, 14, 24, 24)), 1.2, _CAVITY),
    Structure("right_kidney", 160, ((58, -52, -14, 22, 22, 24), (74, -44, -44, 24, 26, 28),
                                    (72, -32, -76, 21, 22, 24)), 0.8, _VISCERA),
    Structure("left_kidney", 160, ((-56, -52, 2, 22, 22, 24), (-73, -44, -28, 24, 26, 28),
                                   (-72, -32, -60, 21, 22, 24)), 0.8, _VISCERA),
    Structure("stomach", 62, ((-50, -2, 72, 32, 30, 28), (-64, 30, 36, 33, 33, 32), (-34, 60, -2, 28, 24, 26),
                              (22, 52, -2, 14, 14, 14)), 1.2, _VISCERA),
    Structure("gallbladder", 22, ((48, 30, 14, 9, 9, 9), (68, 54, -14, 16, 17, 18)), 1.2, _VISCERA),
    Structure("pancreas", 92, ((22, 18, -32, 17, 16, 20), (6, 28, -4, 12, 10, 14), (-36, 16, 2, 14, 13, 15),
                               (-82, -14, 16, 12, 11, 12)), 0.7, _VISCERA),
    Structure("duodenum", 76, ((28, 46, 0, 13, 13, 13), (46, 18, -8, 12, 12, 12), (46, 8, -52, 12, 12, 12),
                               (0, 16, -62, 11, 10, 11), (-28, 6, -28, 10, 10, 10)), 0.6, _VISCERA),
    Structure("inferior_vena_cava", 130, ((24, -10, -200, 11, 9, 16), (26, -12, 130, 13, 10, 16)), 0.3),
    Structure("aorta", 185, ((-4, -8, -190, 9, 9, 16), (-10, -16, 20, 11, 11, 16),
                             (-24, -42, 150, 12, 12, 16), (-22, -36, 270, 13, 13, 16)), 0.3),
    Structure("portal_vein_and_splenic_vein", 165,
              ((-80, -28, 24, 7, 7, 7), (-34, 2, 10, 7, 7, 7), (8, 14, 6, 8, 8, 8), (44, 8, 40, 8, 8, 8)),
              0.4, _VISCERA),
    Structure("right_adrenal_gland", 70, ((34, -30, 34, 7, 9, 12), (42, -42, 22, 7, 9, 10)), 0.3, _VISCERA),
    Structure("left_adrenal_gland", 70, ((-32, -22, 36, 7, 9, 12), (-38, -34, 26, 7, 9, 10)), 0.3, _VISCERA),
    Structure("esophagus", 55, ((-26, 2, 82, 11, 10, 10), (-6, -14, 118, 10, 9, 12),
                                (-1, -22, 175, 9, 8, 12)), 0.3),
    *_build_pair("muscle", 50, ((30, -44, -50, 8, 10, 30), (46, -22, -230, 20, 20, 30)), "cavity"),
    *_build_pair("muscle", 50, ((28, -86, -400, 28, 20, 60), (24, -88, 400, 22, 16, 60)), "cavity"),
    *_build_pair("bone", 380, ((116, -14, -215, 12, 50, 36), (84, -10, -300, 20, 34, 36)), "cavity"),
    Structure("bone", 420, ((0, -76, -400, 15, 18, 60), (0, -82, 400, 13, 16, 60)), 0),
    Structure("canal", 30, ((0, -72, -400, 8, 8, 60), (0, -76, 400, 7, 7, 60)), 0),
    Structure("spine", 260, ((0, -42, -400, 24, 19, 60), (0, -46, 0, 21, 17, 60),
                             (0, -56, 400, 15, 13, 60)), 0),
)  # fmt: skip
_TISSUES = ["air", *dict.fromkeys(structure.name for structure in ANATOMY)]


def make_phantom(
    seed: int, spacing: tuple[float, float, float] = SPACING_MM, noise_hu: float = 12.0
) -> tuple[Volume, np.ndarray]:
    """Generate an int16 scan from lungs to pelvis in RAS order, and uint8 labels with the ids of `ORGANS`.

    A seed gives the same anatomy at every spacing.
    """
    rng = np.random.default_rng(seed)
    start = np.array([-_FIELD_OF_VIEW_MM[0] / 2, -_FIELD_OF_VIEW_MM[1] / 2, -rng.uniform(170, 260)])
    stop = np.array([-start[0], -start[1], rng.uniform(215, 260)])
    axes = [
        np.arange(a + step / 2, b, step, dtype=np.float32)
        for a, b, step in zip(start, stop, spacing, strict=True)
    ]
    coordinates = _sample_coordinates(axes, rng)
    tissue, hu = _draw_anatomy(coordinates, rng)
    _add_detail(tissue, hu, coordinates, rng)
    hu = ndimage.gaussian_filter(hu, 0.45) + noise_hu * rng.standard_normal(hu.shape, dtype=np.float32)

    affine = nib.affines.from_matvec(np.diag(spacing), [axis[0] for axis in axes])
    organ_ids = np.array([ORGANS.index(name) + 1 if name in ORGANS else 0 for name in _TISSUES], np.uint8)
    return Volume(np.rint(hu).clip(-1024).astype(np.int16), affine), organ_ids[tissue]


def write_phantoms(output_dir: str | Path, count: int = 12, seed: int = 0) -> Path:
    """Write phantoms with their labels in the Decathlon layout, and return `output_dir`.

    Args:
        output_dir: a new directory, or one that contains only phantoms.
        count: the number of cases. From 3 up, a sixth each are validation and test cases.
        seed: determines their anatomy.
    """
    output_dir = Path(output_dir)
    json_path = output_dir / "dataset.json"
    if count < 1:
        raise InputError(f"The number of phantoms must be at least one, got count={count}.")
    names = [path.name for path in output_dir.glob("[il]*T[rs]/[!.]*")]
    if (json_path.exists() and not read_json_object(json_path).get("synthetic")) or any(
        not name.startswith("phantom") for name in names
    ):
        raise InputError(f"{output_dir}: contains another dataset. Write the phantoms to a new directory.")
    held_out_count = max(1, count // 6) if count > 2 else 0
    splits = (
        ["training"] * (count - 2 * held_out_count)
        + ["validation"] * held_out_count
        + ["test"] * held_out_count
    )
    entries: dict[str, list[dict[str, str]]] = {"training": [], "validation": [], "test": []}
    for index, split in enumerate(splits):
        scan, labels = make_phantom(int(np.random.SeedSequence([seed, index]).generate_state(1)[0]))
        file = f"{'Ts' if split == 'test' else 'Tr'}/phantom{index:03d}.nii.gz"
        with write_atomically(output_dir / f"images{file}") as temporary_path:
            nib.save(nib.Nifti1Image(scan.array, scan.affine), temporary_path)
        write_mask(Volume(labels, scan.affine), output_dir / f"labels{file}", ORGANS)
        entries[split].append({"image": f"./images{file}", "label": f"./labels{file}"})
    description = {
        "name": "Abdominal phantoms",
        "synthetic": True,
        "modality": {"0": "CT"},
        "labels": dict(enumerate(("background", *ORGANS))),
    }
    with write_atomically(json_path) as temporary_path:
        temporary_path.write_text(json.dumps(description | entries, indent=1) + "\n", encoding="utf-8")
    return output_dir


def _sample_coordinates(axes: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """Map each voxel to the coordinates of `ANATOMY`, for a patient of random size, pose and shape."""
    x, y, z = (
        (axis - rng.uniform(-8, 8)) / rng.uniform(0.88, 1.08)
        for axis in np.meshgrid(*axes, indexing="ij", sparse=True)
    )

    def sample_wave(coordinate: np.ndarray) -> np.ndarray:
        return rng.uniform(2, 5) * np.sin(coordinate / rng.uniform(30, 70) + rng.uniform(0, 2 * np.pi))

    roll = rng.uniform(-0.08, 0.08)
    return [
        x + roll * y + sample_wave(y) + sample_wave(z),
        y - roll * x + sample_wave(x) + sample_wave(z),
        z + sample_wave(x) + sample_wave(y),
    ]


def _draw_anatomy(coordinates: list[np.ndarray], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    tissue = np.zeros(coordinates[0].shape, np.uint8)
    hu = np.full(tissue.shape, -1000, np.float32)
    enhancement = rng.uniform(0.85, 1.15)
    other_axes = ((1, 2), (0, 2), (0, 1))
    spans = [
        (values.min(axis=other), values.max(axis=other))
        for values, other in zip(coordinates, other_axes, strict=True)
    ]
    for structure in ANATOMY:
        mask = np.zeros(tissue.shape, bool)
        for center, radii in _sample_ellipsoids(structure, rng):
            overlaps = [
                (high > c - r) & (low < c + r) for (low, high), c, r in zip(spans, center, radii, strict=True)
            ]
            if all(planes.any() for planes in overlaps):
                region = tuple(
                    slice(planes.argmax(), len(planes) - planes[::-1].argmax()) for planes in overlaps
                )
                mask[region] |= (
                    sum(
                        ((p[region] - c) / r) ** 2 for p, c, r in zip(coordinates, center, radii, strict=True)
                    )
                    < 1
                )
        if structure.within:
            mask[mask] = np.isin(tissue[mask], [_TISSUES.index(name) for name in structure.within])
        tissue[mask] = _TISSUES.index(structure.name)
        hu[mask] = structure.hu * (enhancement if structure.hu > 60 else 1) + rng.normal(0, 4)
    return tissue, hu


def _sample_ellipsoids(structure: Structure, rng: np.random.Generator) -> np.ndarray:
    """Return (n, 2, 3) centers and radii of overlapping ellipsoids along a random variant of the path."""
    path = np.array(structure.path, np.float32).reshape(-1, 2, 3)
    path[:, 0] += structure.variability * (rng.uniform(-5, 5, 3) + rng.uniform(-4, 4, (len(path), 3)))
    path[:, 1] *= 1 + min(structure.variability, 1.2) * rng.uniform(-0.12, 0.12)
    ellipsoids = [path[-1:]]
    for first, last in pairwise(path):
        distance_in_radii = np.linalg.norm((last[0] - first[0]) / np.minimum(first[1], last[1]))
        ellipsoids.append(
            np.linspace(first, last, int(2 * distance_in_radii) + 1, endpoint=False, dtype=np.float32)
        )
    return np.concatenate(ellipsoids)


def _add_detail(
    tissue: np.ndarray, hu: np.ndarray, coordinates: list[np.ndarray], rng: np.random.Generator
) -> None:
    """Add discs, ribs, gastric gas, and a smooth bias field so that no organ is constant."""
    x, y, z = coordinates
    hu[(tissue == _TISSUES.index("spine")) & (z % 32 < 7)] = 85
    wall = (tissue == _TISSUES.index("muscle")) & (np.abs(x) > 60)
    hu[wall & ((z + 0.4 * y) % 30 < 10) & (z > -30)] = 380
    stomach = tissue == _TISSUES.index("stomach")
    lumen = ndimage.binary_erosion(stomach)
    hu[lumen] = rng.uniform(10, 45)
    hu[lumen & (y > rng.uniform(50, 75))] = -900
    hu += 7 * np.sin(x / 23 + y / 31 + rng.uniform(0, 6)) * np.sin(z / 27 + rng.uniform(0, 6))
