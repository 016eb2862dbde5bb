import numpy as np
import pytest
import SimpleITK as sitk
import surface_distance
from scipy import ndimage
from scipy.spatial.distance import cdist

from monai_ext.errors import InputError
from monai_ext.metrics import organ
from monai_ext.metrics.cases import score_case

SPACING = (0.7, 1.3, 2.9)


def generate_masks(seed, shape=(31, 24, 13)):
    """Generate two irregular, overlapping masks with holes and several components, touching the border."""
    rng = np.random.default_rng(seed)
    shared, noise = (ndimage.gaussian_filter(rng.normal(size=shape), sigma) for sigma in (3, 2))
    return (shared + 0.3 * noise > 0.01).astype(np.uint8), (shared > 0.01).astype(np.uint8)


def score_liver(prediction, reference, spacing=SPACING, **settings):
    (row,) = score_case("a", prediction, reference, spacing, {"liver": 1}, **settings)
    return row


def compute_itk_average_hausdorff(prediction, reference, spacing):
    images = [sitk.GetImageFromArray(mask.T) for mask in (prediction, reference)]
    for image in images:
        image.SetSpacing(spacing)
    hausdorff = sitk.HausdorffDistanceImageFilter()
    hausdorff.Execute(*images)
    return hausdorff.GetAverageHausdorffDistance()


@pytest.mark.filterwarnings("ignore:Please import:DeprecationWarning")
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("search_radius", [1, 8])
@pytest.mark.parametrize("voxels_per_query", [0, 10**9], ids=["tree", "transform"])
def test_score_case_distances_match_itk_and_surface_distance(
    seed, voxels_per_query, search_radius, monkeypatch
):
    monkeypatch.setattr(organ, "SEARCH_RADIUS_VOXELS", search_radius)
    monkeypatch.setattr(organ, "VOXELS_PER_QUERY", voxels_per_query)
    prediction, reference = generate_masks(seed)
    row = score_liver(np.asfortranarray(prediction), np.asfortranarray(reference))

    assert row["avg_hausdorff_mm"] == pytest.approx(
        compute_itk_average_hausdorff(prediction, reference, SPACING), 1e-5
    )
    # The package asks for np.bool, which NumPy 1.26 lacks.
    monkeypatch.setattr(np, "bool", np.bool_, raising=False)
    surfaces = surface_distance.compute_surface_distances(reference > 0, prediction > 0, SPACING)
    assert row["hd95_mm"] == pytest.approx(surface_distance.compute_robust_hausdorff(surfaces, 95))
    assert row["surface_dice"] == pytest.approx(
        surface_distance.compute_surface_dice_at_tolerance(surfaces, 2)
    )


@pytest.mark.parametrize("width", [1, 3, 7, 10])
@pytest.mark.parametrize("max_offsets", [0, 10**9], ids=["transform", "dilation"])
def test_score_case_trimap_dice_matches_brute_force(width, max_offsets, monkeypatch):
    monkeypatch.setattr(organ, "MAX_DILATION_OFFSETS", max_offsets)
    prediction, reference = (mask > 0 for mask in generate_masks(1, (20, 16, 9)))
    boundary = np.argwhere(reference & ~ndimage.binary_erosion(reference)) * SPACING
    voxels = np.argwhere(np.ones_like(reference)) * SPACING
    band = (cdist(voxels, boundary).min(axis=1) <= width + 1e-9).reshape(reference.shape)
    expected = 2 * (prediction & reference)[band].sum() / (prediction[band].sum() + reference[band].sum())
    assert score_liver(prediction, reference)[f"trimap_dice_{width}_mm"] == pytest.approx(expected)


def test_score_case_overlap_and_volume_of_two_blocks():
    prediction, reference = np.zeros((2, 20, 20, 20), np.uint8)
    reference[2:12, 2:12, 2:12] = 1
    prediction[2:12, 2:12, 8:13] = 1
    row = score_liver(prediction, reference, (1, 2, 5))
    expected = {
        "dice": 800 / 1500,
        "recall": 0.4,
        "precision": 0.8,
        "reference_ml": 10,
        "volume_error_ml": -5,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected)


def test_score_case_perfect_prediction():
    row = score_liver(generate_masks(0)[1], generate_masks(0)[1])
    assert [row[name] for name in ("dice", "surface_dice", "trimap_dice_1_mm")] == [1, 1, 1]
    assert [row[name] for name in ("avg_hausdorff_mm", "hd95_mm", "volume_error_ml")] == [0, 0, 0]


def test_score_case_gives_false_negatives_and_positives_worst_scores():
    prediction, reference = np.zeros((2, 3, 4, 6), np.uint8)
    reference[0, 0, 0], prediction[-1, -1, -1] = 1, 1
    reference[1, 1, 1], prediction[2, 2, 2] = 2, 3
    organs = {"far": 1, "false_negative": 2, "false_positive": 3, "absent": 4}
    far, false_negative, false_positive, absent = rows = score_case(
        "a", prediction, reference, (1, 1, 2), organs
    )

    assert [row["status"] for row in rows] == ["found", "missed", "invented", "absent"]
    for row in (false_negative, false_positive):
        assert row["dice"] == row["precision"] == row["surface_dice"] == row["trimap_dice_5_mm"] == 0
        assert row["hd95_mm"] == row["avg_hausdorff_mm"] == 13 > max(far["hd95_mm"], far["avg_hausdorff_mm"])
    assert absent["dice"] is absent["hd95_mm"] is None


def test_score_case_missing_prediction_gets_worst_scores():
    row = score_liver(None, np.zeros((3, 4, 6), np.uint8), (1, 1, 2))
    assert (row["status"], row["dice"], row["hd95_mm"]) == ("no_prediction", 0, 13)


def test_score_case_native_protocol_ignores_box():
    prediction, reference = np.zeros((2, 10, 10, 10), np.uint8)
    reference[2:4, 2:4, :] = prediction[2:4, 2:4, :5] = 1
    box = np.array([[-3, 0, 0], [30, 10, 5]])
    assert score_liver(prediction, reference, box=box)["dice"] == pytest.approx(2 / 3)
    assert score_liver(prediction, reference, box=box, protocol="box")["dice"] == 1


def test_score_case_paper_protocol_uses_resampled_voxels():
    prediction, reference = np.zeros((2, 40, 30, 20), np.uint8)
    reference[10:16, 8:12, 5:8] = prediction[11:18, 8:13, 4:8] = 1
    row = score_liver(prediction, reference, box=np.array([[2, 3, 1], [38, 27, 19]]), protocol="paper")

    enlarged = [
        np.kron(mask[2:38, 3:27, 1:19], np.ones((4, 6, 8), np.uint8)) for mask in (prediction, reference)
    ]
    fine = (0.7 / 4, 1.3 / 6, 2.9 / 8)
    assert row["avg_hausdorff_voxels"] == pytest.approx(
        compute_itk_average_hausdorff(*enlarged, (1, 1, 1)), 1e-5
    )
    assert row["avg_hausdorff_mm"] == pytest.approx(compute_itk_average_hausdorff(*enlarged, fine), 1e-5)
    assert row["surface_dice"] == pytest.approx(score_liver(*enlarged, fine)["surface_dice"])
    assert row["reference_ml"] == pytest.approx(72 * np.prod(SPACING) / 1000)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"protocol": "papers"}, "Unknown scoring protocol"),
        ({"protocol": "paper"}, "requires a box"),
        ({"protocol": "box", "box": np.array([[50, 0, 0], [60, 5, 5]])}, "contains no voxel"),
    ],
)
def test_score_case_rejects_invalid_protocol_or_box(settings, message):
    with pytest.raises(InputError, match=message):
        score_liver(*generate_masks(0), **settings)


def test_compute_dice_is_nan_for_two_empty_masks():
    mask = np.array([True, True, True, False])
    assert organ.compute_dice(mask, mask[::-1]) == pytest.approx(4 / 6)
    assert np.isnan(organ.compute_dice(mask & False, mask & False))


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("gap", [1, 8, 9, 253, 254, 299])
def test_score_case_measures_distance_between_two_voxels(axis, gap):
    prediction, reference = np.zeros((2, 300, 1, 1), np.uint8)
    reference[0] = prediction[gap] = 1
    spacing = np.roll([0.01, 1, 1], axis)
    row = score_liver(np.moveaxis(prediction, 0, axis), np.moveaxis(reference, 0, axis), spacing)
    assert row["avg_hausdorff_mm"] == pytest.approx(gap * 0.01)
