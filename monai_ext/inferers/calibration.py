"""A logistic regression from an organ's quality metrics to its Dice, fitted on held-out scans."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import expit, logit

from monai_ext.inferers.diagnostics import DiceEstimate, OrganQualityMetrics

# An organ is doubtful if its predicted Dice is this far below its typical Dice, or below `MIN_DICE`. A small
# organ's Dice is lower and varies more, so it may also drop by a fraction of its typical distance from 1.
MAX_DICE_DROP, MAX_RELATIVE_DROP, MIN_DICE = 0.12, 0.5, 0.4
MIN_CASE_COUNT = 3
# Errors beyond this count linearly in the fit, so that a few mislabeled organs do not dominate it.
HUBER_DELTA = 0.05
# The L2 penalties on the distance from the prior, relative to the squared error of one sample.
COEFFICIENT_PENALTY, OFFSET_PENALTY = 0.01, 0.1
STORED_DECIMALS = 3


class OrganCalibration(NamedTuple):
    """An organ's term in the logit of its predicted Dice, and its median Dice on clean scans."""

    offset: float = 0.0
    typical_dice: float = 0.75


class CalibrationSample(NamedTuple):
    """The metrics and the true Dice of one predicted organ. Degraded scans do not set the typical Dice."""

    organ: str
    metrics: OrganQualityMetrics
    dice: float
    is_degraded: bool = False


def compute_features(metrics: OrganQualityMetrics) -> dict[str, float]:
    """Compute the regression's inputs. Weights store coefficients under these names, so none may change."""
    localizer_dice = metrics.expected_dice if metrics.localizer_dice is None else metrics.localizer_dice
    return {
        "intercept": 1.0,
        "expected_dice_logit": float(logit(np.clip(metrics.expected_dice, 0.01, 0.99))),
        "localizer_shortfall": max(metrics.expected_dice - localizer_dice, 0),
        "removed_fraction": min(metrics.removed_fraction, 1),
    }


@dataclass(frozen=True)
class Calibration:
    """The regression's parameters for one set of weights.

    Attributes:
        coefficients: by the names of `compute_features`.
        organs: by organ name. The Dice of any other organ is not reported.
    """

    coefficients: Mapping[str, float]
    organs: Mapping[str, OrganCalibration]

    def to_dict(self) -> dict[str, Any]:
        """Serialize for `ModelMetadata.calibration`."""
        organs = {organ: [values.offset, values.typical_dice] for organ, values in self.organs.items()}
        return {"coefficients": dict(self.coefficients), "organs": organs}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        organs = {organ: OrganCalibration(*values) for organ, values in stored["organs"].items()}
        return cls(stored["coefficients"], organs)

    def estimate_dice(self, organ: str, metrics: OrganQualityMetrics) -> DiceEstimate:
        offset, typical_dice = self.organs.get(organ, OrganCalibration())
        features = compute_features(metrics)
        dice = expit(offset + sum(value * features[name] for name, value in self.coefficients.items()))
        max_drop = max(MAX_DICE_DROP, MAX_RELATIVE_DROP * (1 - typical_dice))
        return DiceEstimate(float(dice), max(typical_dice - max_drop, MIN_DICE), organ in self.organs)


# Fitted to unet_tsd of 0.5.0. It is the prior of every fit, and flags the organs of uncalibrated weights.
DEFAULT_CALIBRATION = Calibration(
    {"intercept": -0.68, "expected_dice_logit": 1.2, "localizer_shortfall": -0.15, "removed_fraction": -0.75},
    {
        "spleen": OrganCalibration(0.16, 0.95),
        "pancreas": OrganCalibration(0.02, 0.8),
        "left_kidney": OrganCalibration(0.07, 0.95),
        "gallbladder": OrganCalibration(0.0, 0.78),
        "esophagus": OrganCalibration(-0.18, 0.74),
        "liver": OrganCalibration(0.0, 0.96),
        "stomach": OrganCalibration(-0.08, 0.93),
        "duodenum": OrganCalibration(0.0, 0.71),
        "right_kidney": OrganCalibration(0.07, 0.94),
        "aorta": OrganCalibration(0.0, 0.92),
        "inferior_vena_cava": OrganCalibration(-0.07, 0.88),
        "portal_vein_and_splenic_vein": OrganCalibration(0.18, 0.74),
        "right_adrenal_gland": OrganCalibration(-0.06, 0.63),
        "left_adrenal_gland": OrganCalibration(-0.16, 0.65),
    },
)


def add_dice_estimates(
    organ_metrics: Mapping[int, OrganQualityMetrics], organs: Sequence[str], stored: Mapping[str, Any] | None
) -> dict[int, OrganQualityMetrics]:
    """Return `organ_metrics` with their `estimate`, from `DEFAULT_CALIBRATION` if `stored` lacks the organ.

    Args:
        organ_metrics: of one network, by label id.
        organs: organ names, in the order of their label ids from 1.
        stored: the network's `ModelMetadata.calibration`.
    """
    calibration, estimated = Calibration.from_dict(stored) if stored else Calibration({}, {}), {}
    for label_id, metrics in organ_metrics.items():
        if (organ := organs[label_id - 1]) in calibration.organs:
            estimate = calibration.estimate_dice(organ, metrics)
        else:
            estimate = DEFAULT_CALIBRATION.estimate_dice(organ, metrics)._replace(is_calibrated=False)
        estimated[label_id] = metrics._replace(estimate=estimate)
    return estimated


def fit_calibration(samples: Sequence[CalibrationSample]) -> Calibration:
    """Fit by robust least squares, regularized towards `DEFAULT_CALIBRATION` so that few cases suffice."""
    from scipy.optimize import minimize  # A slow import, which inference does not need.

    names, organs = list(DEFAULT_CALIBRATION.coefficients), sorted({sample.organ for sample in samples})
    design = np.array(
        [
            [*map(compute_features(sample.metrics).get, names), *(sample.organ == organ for organ in organs)]
            for sample in samples
        ],
        float,
    )
    dice = np.array([sample.dice for sample in samples])
    offsets = [DEFAULT_CALIBRATION.organs.get(organ, OrganCalibration()).offset for organ in organs]
    prior = np.array([*DEFAULT_CALIBRATION.coefficients.values(), *offsets], float)
    penalties = np.repeat([COEFFICIENT_PENALTY, OFFSET_PENALTY], [len(names), len(organs)])

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        predicted, shift = expit(design @ parameters), parameters - prior
        errors = predicted - dice
        scale = np.hypot(1, errors / HUBER_DELTA)
        loss = 2 * HUBER_DELTA**2 * (scale - 1).sum() + penalties @ shift**2
        return loss, 2 * (design.T @ (errors / scale * predicted * (1 - predicted)) + penalties * shift)

    parameters = minimize(compute_loss_and_gradient, prior, jac=True).x.round(STORED_DECIMALS).tolist()
    organ_calibrations = {}
    for organ, offset in zip(organs, parameters[len(names) :], strict=True):
        if clean := [sample.dice for sample in samples if sample.organ == organ and not sample.is_degraded]:
            organ_calibrations[organ] = OrganCalibration(offset, round(median(clean), STORED_DECIMALS))
    return Calibration(dict(zip(names, parameters, strict=False)), organ_calibrations)
