"""Cropping and resampling, checked on linear ramps and against SciPy."""

from itertools import product

import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from monai_ext.errors import InputError
from monai_ext.io.volume import Volume
from monai_ext.transforms import post
from monai_ext.transforms.augmentation.crop import RandCropResampled
from monai_ext.transforms.augmentation.spatial import Ellipsoid, deform_points, fit_organ_ellipsoids
from monai_ext.transforms.crop import CompactCased, CropResampled
from monai_ext.transforms.io import WindowScand
from monai_ext.transforms.post import find_spurious_components
from monai_ext.transforms.resample import (
    build_point_grid,
    downsample_by_averaging,
    make_meta_tensor,
    resample_volume,
    unwrap_meta_tensor,
)

SLOPE = np.array([1.0, -2.0, 3.0])


def sample_centered_affine(rng, shape, spacing, oblique=False):
    """Sample an affine with any axis order and flips, and the grid's center at the origin."""
    matrix = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3) * rng.uniform(*spacing, 3)
    matrix = Rotation.from_rotvec(rng.normal(0, 0.3, 3)).as_matrix() @ matrix if oblique else matrix
    return from_matvec(matrix, -matrix @ (np.array(shape) - 1) / 2)


def get_voxel_centers(affine, shape):
    return apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))


def make_ramp(affine, shape):
    return torch.tensor(get_voxel_centers(affine, shape) @ SLOPE, dtype=torch.float32)[None]


@pytest.mark.parametrize("oblique", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_resampling_preserves_world_positions(seed, oblique):
    rng = np.random.default_rng(seed)
    source, target = (
        sample_centered_affine(rng, (30, 34, 38), (1, 2), oblique),
        sample_centered_affine(rng, (5, 6, 7), (1, 2)),
    )
    result = resample_volume(make_ramp(source, (30, 34, 38)), source, target, (5, 6, 7))
    torch.testing.assert_close(result, make_ramp(target, (5, 6, 7)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(6))
def test_downsampling_is_centered_and_invariant_to_flips(seed):
    affine = sample_centered_affine(np.random.default_rng(seed), (21, 17, 13), (0.4, 1.4))
    volume = make_ramp(affine, (21, 17, 13))
    averaged, averaged_affine = downsample_by_averaging(volume, affine, 1.5)
    torch.testing.assert_close(averaged, make_ramp(averaged_affine, averaged.shape[1:]), atol=1e-3, rtol=0)
    mirrored, _ = downsample_by_averaging(
        volume.flip(1), affine @ from_matvec(np.diag([-1, 1, 1]), [20, 0, 0]), 1.5
    )
    torch.testing.assert_close(mirrored.flip(1), averaged, atol=1e-4, rtol=0)


@pytest.mark.parametrize("oblique", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_restore_mask_matches_interpolated_argmax(seed, oblique, monkeypatch):
    monkeypatch.setattr(post, "SLAB_VOXELS", 10_000)
    rng = np.random.default_rng(seed)
    labels = np.zeros((14, 14, 14), int)
    labels[2:7, 3:9, 2:8], labels[7:12, 4:8, 4:11], labels[3:9, 9:12, 5:12] = 1, 2, 4
    probabilities = (
        (torch.eye(5)[labels] * 4 + torch.tensor(rng.random((14, 14, 14, 5)))).softmax(-1).movedim(-1, 0)
    )
    grid, scan = (
        sample_centered_affine(rng, labels.shape, (2, 3)),
        sample_centered_affine(rng, (50, 40, 30), (0.7, 1.5), oblique),
    )
    indices = np.moveaxis(get_voxel_centers(np.linalg.inv(grid) @ scan, (50, 40, 30)), -1, 0)
    expected = np.argmax(
        [ndimage.map_coordinates(s, indices, order=1, mode="grid-constant") for s in probabilities.numpy()], 0
    )
    mask = post.restore_mask(probabilities.float(), grid, scan, (50, 40, 30)).numpy()
    assert mask.dtype == np.uint8 and set(np.unique(mask)) == {0, 1, 2, 4}
    assert (mask != expected).sum() <= 2


def test_window_clamps_padding_and_metal():
    clean = np.random.default_rng(0).choice([-1000, 40, 900], (12, 12, 4)).astype(np.int16)
    extreme = np.select([clean == -1000, clean == 900], [-3024, 30000], clean).astype(np.int16)
    window = WindowScand([-125, 275])
    images = [
        unwrap_meta_tensor(window({"scan": Volume(a, np.diag([0.7, 0.7, 3, 1]))})["image"])[0]
        for a in (clean, extreme)
    ]
    assert torch.equal(*images) and images[0].min() >= 0 and images[0].max() <= 1


def make_two_block_case(seed, box=None):
    """Build a case with a bright organ 1 on the patient's left and a dimmer organ 2 on the right."""
    shape = (60, 64, 68)
    affine = sample_centered_affine(np.random.default_rng(seed), shape, (4, 5))
    x, y, z = np.moveaxis(get_voxel_centers(affine, shape), -1, 0)
    labels = ((np.abs(y) < 50) & (np.abs(z) < 60) & (np.abs(np.abs(x) - 60) < 45)) * np.where(x < 0, 1, 2)
    scan = Volume(np.array([0, 400, 200], np.int16)[labels], affine)
    case = WindowScand([0, 400], box)({"scan": scan, "label": labels.astype(np.uint8), "annotated": None})
    return CompactCased(["spleen", "liver"])(case)


@pytest.mark.parametrize("seed", range(8))
def test_augmentation_keeps_image_and_label_aligned_without_mirroring(seed):
    crop = RandCropResampled(32).set_random_state(seed)(make_two_block_case(seed))
    image, label = crop["image"][0], crop["label"][0]
    assert ((image - torch.tensor([0, 1, 0.5])[label.long()]).abs() < 0.3).float().mean() > 0.96
    left, right = (torch.nonzero(label == organ)[:, 0].float().mean() for organ in (1, 2))
    assert not left > right  # a partial field of crop may contain only one of them


def test_cutmix_copies_labels_and_stops_before_training_ends():
    case, cutmix_source = make_two_block_case(0), make_two_block_case(1)
    cutmix_source["image"], cutmix_source["label"] = (
        cutmix_source["image"] / 2,
        cutmix_source["label"] + 2 * (cutmix_source["label"] > 0).byte(),
    )
    intensities, cutmix_counts = torch.tensor([0, 1, 0.5, 0.5, 0.25]), {0.5: 0, 1: 0}
    for progress, seed in product(cutmix_counts, range(12)):
        crop = RandCropResampled(32).set_random_state(seed)(
            case | {"cutmix_source": cutmix_source, "progress": progress}
        )
        assert ((crop["image"] - intensities[crop["label"].long()]).abs() < 0.15).float().mean() > 0.92
        cutmix_counts[progress] += bool(crop["label"].max() > 2)
    assert 3 <= cutmix_counts[0.5] < 12 and cutmix_counts[1] == 0


def test_organ_ellipsoid_is_in_millimeters():
    labels = np.zeros((40, 30, 20), np.uint8)
    labels[10:30, 10:20, 5:10] = 3
    (organ,) = fit_organ_ellipsoids(labels, np.diag([1, 4, 2, 1]), {"spleen": 1, "liver": 3}).values()
    np.testing.assert_allclose(organ.center, [19.5, 58, 14])
    np.testing.assert_allclose(organ.stds, np.array([10, 20, 40]) / 12**0.5, rtol=0.03)
    np.testing.assert_allclose(np.abs(organ.axes), np.eye(3)[:, [2, 0, 1]], atol=1e-9)


def test_deformation_scales_small_organ_without_folding():
    points = build_point_grid([torch.linspace(-120, 120, 48)] * 3)
    ball, volumes = Ellipsoid(np.zeros(3), np.eye(3), np.full(3, 9.0)), {True: [], False: []}
    for has_organ, seed in product(volumes, range(20)):
        moved = deform_points(
            points, {"gallbladder": ball} if has_organ else {}, np.random.RandomState(seed), np.ones(3)
        )
        assert (torch.stack(torch.gradient(moved, dim=(0, 1, 2)), -1).det() > 0).float().mean() > 0.999
        volumes[has_organ].append(np.log((moved.norm(dim=-1) < 20).sum().item()))
    assert np.std(volumes[True]) > 1.3 * np.std(volumes[False])


def test_specified_roi_is_cropped_exactly():
    affine, scan = np.diag([2.0, 3, 4, 1]), np.random.default_rng(0).integers(0, 400, (40, 40, 40), np.int16)
    labels = (scan % 3).astype(np.uint8)
    case = WindowScand([0, 400], [[2, 3, 4], [34, 35, 36]])({"scan": Volume(scan, affine), "label": labels})
    crop = RandCropResampled(32, augment=False)(CompactCased(["spleen", "liver"])(case | {"annotated": None}))
    assert np.array_equal(crop["label"][0], labels[2:34, 3:35, 4:36])
    assert np.allclose(crop["image"][0], scan[2:34, 3:35, 4:36] / 400, atol=1e-3)


def test_grid_ramp_and_2d_slices_set_crop_shape():
    case, ramped = make_two_block_case(0), RandCropResampled(64, grid_ramp=[[0, 0.5], [0.5, 1]])
    assert [ramped(case | {"progress": p})["image"].shape[1] for p in (0.1, 0.5, 1)] == [32, 64, 64]
    assert RandCropResampled(48, spatial_dims=2, slices=3)(case)["label"].shape == (1, 48, 48, 3)


def test_small_components_are_spurious_but_split_organ_is_not():
    labels = np.zeros((30, 6, 6), np.uint8)
    labels[0:10], labels[12:17], labels[20, 0, 0], labels[25, 0, 0] = 1, 1, 1, 2
    assert np.argwhere(find_spurious_components(labels, voxel_ml=1)).tolist() == [[20, 0, 0]]
    assert np.argwhere(find_spurious_components(labels, voxel_ml=0.1)).tolist() == [[20, 0, 0], [25, 0, 0]]


def test_refinement_crop_has_finer_plane_and_same_slice_spacing():
    labels = np.zeros((180, 130, 110), np.uint8)
    labels[10:170, 10:120, 10:100], labels[70:110, 50:80, 45:65] = 1, 2
    scan = Volume(labels.astype(np.int16), np.diag([2.0, 2, 2, 1]))
    case = WindowScand([0, 400])({"scan": scan, "label": labels, "annotated": None})
    case = CompactCased(["liver", "pancreas"])(case)
    transform = RandCropResampled(64, augment=False, close_up=True).set_random_state(3)
    coarse, refinement = (transform(case | {"step": step})["label"][0] for step in (0, 1))
    assert (coarse.shape, refinement.shape) == ((64, 64, 64), (64, 64, 32))
    # A pancreas of 80 x 60 mm in plane, in an ROI of 346 x 246 mm and a refinement ROI of 190 x 140 mm.
    sizes = [np.ptp(np.argwhere(crop.numpy() == 2), axis=0) + 1 for crop in (coarse, refinement)]
    np.testing.assert_allclose(np.array(sizes)[:, :2], [[14.8, 15.6], [26.9, 27.4]], atol=1)
    assert abs(sizes[0][2] - sizes[1][2]) <= 1


@pytest.mark.parametrize("oblique", [False, True])
def test_crop_resampled_tiles_roi(oblique):
    affine = sample_centered_affine(np.random.default_rng(0), (30, 34, 38), (1, 2), oblique)
    data = {"ct": make_meta_tensor(make_ramp(affine, (30, 34, 38)), affine), "roi": [[-4, -6, 0], [4, 6, 3]]}
    transform = CropResampled("ct", (4, 3, 6))
    actual, actual_affine = unwrap_meta_tensor(transform(data)["ct"])
    expected_affine = from_matvec(np.diag([2, 4, 0.5]), [-3, -4, 0.25])
    np.testing.assert_allclose(actual_affine, expected_affine)
    torch.testing.assert_close(actual, make_ramp(expected_affine, (4, 3, 6)), atol=1e-3, rtol=0)
    points = transform.build_points(np.array(data["roi"]), actual)
    torch.testing.assert_close(transform.sample(data, points)["ct"], actual, atol=1e-3, rtol=0)


def test_crop_resampled_keeps_label_dtype_and_pads_with_zeros():
    labels = torch.randint(1, 200, (1, 6, 6, 6), dtype=torch.uint8)
    data = {"label": make_meta_tensor(labels, np.eye(4)), "roi": [[1.5, 1.5, 3.5], [5.5, 5.5, 7.5]]}
    actual = CropResampled("label", 4, mode="nearest")(data)["label"].as_tensor()
    torch.testing.assert_close(actual[..., :2], labels[:, 2:, 2:, 4:])
    assert not actual[..., 2:].any()


@pytest.mark.parametrize(
    ("arguments", "roi", "message"),
    [
        ({"spatial_size": 0}, [[0, 0, 0], [1, 1, 1]], "spatial_size must be positive"),
        ({"spatial_size": 2, "mode": "cubic"}, [[0, 0, 0], [1, 1, 1]], "mode must be"),
        ({"spatial_size": 2}, [[0, 0, 2], [1, 1, 1]], "roi must be"),
    ],
)
def test_crop_resampled_rejects_invalid_input(arguments, roi, message):
    with pytest.raises(InputError, match=message):
        CropResampled("image", **arguments)(
            {"image": make_meta_tensor(torch.ones(1, 2, 2, 2), np.eye(4)), "roi": roi}
        )
