"""The calibration, on samples from a known relation between the metrics and Dice."""

import json

import numpy as np
import pytest

from monai_ext.inferers.calibration import (
    DEFAULT_CALIBRATION,
    Calibration,
    CalibrationSample,
    OrganCalibration,
    add_dice_estimates,
    fit_calibration,
)
from monai_ext.inferers.diagnostics import DiceEstimate, OrganQualityMetrics, average_organ_metrics


def compute_true_dice(organ, expected_dice):
    odds = (expected_dice / (1 - expected_dice)) ** 1.5 * {"liver": 1, "tumor": 0.3}[organ]
    return odds / (1 + odds)


def make_samples(organ, values, is_degraded=False):
    return [
        CalibrationSample(organ, OrganQualityMetrics(value), compute_true_dice(organ, value), is_degraded)
        for value in values
    ]


@pytest.fixture(scope="module")
def calibration():
    samples = make_samples("liver", [0.8, 0.9, 0.95]) + make_samples("tumor", [0.6, 0.7, 0.8])
    for organ in ("liver", "tumor"):
        samples += make_samples(organ, np.linspace(0.3, 0.9, 100), is_degraded=True)
    mislabeled = [CalibrationSample("liver", OrganQualityMetrics(0.8), 0.0, True)] * 5
    return fit_calibration(samples + mislabeled)


@pytest.mark.parametrize("organ", ["liver", "tumor"])
@pytest.mark.parametrize("expected_dice", [0.45, 0.7, 0.93])
def test_fit_recovers_relation_despite_outliers(calibration, organ, expected_dice):
    estimate = calibration.estimate_dice(organ, OrganQualityMetrics(expected_dice))
    assert estimate.dice == pytest.approx(compute_true_dice(organ, expected_dice), abs=0.02)


def test_typical_dice_is_median_of_clean_scans(calibration):
    assert calibration.organs["liver"].typical_dice == pytest.approx(27 / 28, abs=1e-3)
    # The tumor's typical Dice is 0.52, so the lower bound applies.
    assert calibration.estimate_dice("tumor", OrganQualityMetrics(0.7)).min_dice == 0.4


def test_fit_on_few_similar_cases_still_detects_poor_masks():
    dice_by_expected = {0.95: 0.96, 0.96: 0.95, 0.955: 0.955}
    calibration = fit_calibration(
        [CalibrationSample("liver", OrganQualityMetrics(x), dice) for x, dice in dice_by_expected.items()]
    )
    good, poor = (calibration.estimate_dice("liver", OrganQualityMetrics(x)) for x in (0.955, 0.7))
    assert good.dice == pytest.approx(0.955, abs=0.015) and poor.dice < poor.min_dice < good.dice


def test_organs_without_calibration_use_default(calibration):
    stored, metrics = json.loads(json.dumps(calibration.to_dict())), OrganQualityMetrics(0.8)
    assert Calibration.from_dict(stored) == calibration
    organ_metrics, organs = {1: metrics, 2: metrics}, ["tumor", "spleen"]
    calibrated, uncalibrated = (add_dice_estimates(organ_metrics, organs, value) for value in (stored, None))
    assert calibrated[1].estimate == calibration.estimate_dice("tumor", metrics)
    assert calibrated[1].estimate.is_calibrated and not uncalibrated[1].estimate.is_calibrated
    default = DEFAULT_CALIBRATION.estimate_dice("spleen", metrics)._replace(is_calibrated=False)
    assert calibrated[2].estimate == uncalibrated[2].estimate == default


@pytest.mark.parametrize(
    ("inter_member_dice", "expected_dice"), [({}, 0.8), ({1: 0.9}, 0.8), ({1: 0.4}, 0.4)]
)
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_ensemble_estimate_is_capped_mean(inter_member_dice, expected_dice, is_calibrated):
    estimates = [DiceEstimate(0.9, 0.8, True), DiceEstimate(0.7, 0.6, is_calibrated)]
    members = [{1: OrganQualityMetrics(0.9, estimate=estimate)} for estimate in estimates]
    estimate = average_organ_metrics(members, inter_member_dice)[1].estimate
    assert estimate == pytest.approx((expected_dice, 0.7, is_calibrated))


@pytest.mark.parametrize(("typical_dice", "min_dice"), [(0.95, 0.83), (0.76, 0.64), (0.64, 0.46)])
def test_limit_is_wider_for_organs_with_low_typical_dice(typical_dice, min_dice):
    calibration = Calibration({}, {"organ": OrganCalibration(0.0, typical_dice)})
    assert calibration.estimate_dice("organ", OrganQualityMetrics()).min_dice == pytest.approx(min_dice)
