import pytest

from monai_ext.inferers.diagnostics import DiceEstimate, OrganQualityMetrics
from monai_ext.results.quality_control import assess_case, flag_organ


def make_row(organ, volume_ml, mean_hu=60.0, status="ok"):
    return {"organ": organ, "volume_ml": volume_ml, "mean_hu": mean_hu, "status": status, "reason": ""}


def make_metrics(dice=0.95, is_calibrated=True, **fields):
    return OrganQualityMetrics(0.9, estimate=DiceEstimate(dice, 0.8, is_calibrated), **fields)


@pytest.mark.parametrize(
    ("row", "metrics", "predicted_dice", "reason"),
    [
        (
            make_row("gallbladder", 0.6, 106),
            make_metrics(),
            0.95,
            "volume 0.6 mL is below 4 mL; mean density 106 HU is above 85 HU",
        ),
        (make_row("left_kidney", 0.9), None, None, "volume 0.9 mL is below 50 mL"),
        (make_row("spleen", 200, 540), make_metrics(), 0.95, "mean density 540 HU is above 230 HU"),
        (make_row("spleen", 200), make_metrics(0.81234), 0.812, ""),
        (make_row("thymus", 20), make_metrics(0.7), 0.7, "predicted Dice 0.70 is under the limit of 0.80"),
        (make_row("spleen", 200), make_metrics(0.7, False), None, "the model's confidence is low"),
        (make_row("spleen", 200), make_metrics(0.9, False), None, ""),
        (
            make_row("spleen", 200),
            make_metrics(0.3, inter_member_dice=0.3),
            0.3,
            "the ensemble's members disagree",
        ),
        (
            make_row("liver", 9000, status="cut off"),
            make_metrics(),
            0.95,
            "volume 9000 mL is above 4500 mL; only part of it is in the mask",
        ),
        (make_row("liver", 90, status="cut off"), make_metrics(), 0.95, ""),
        (make_row("duodenum", 3, status="cut off"), make_metrics(0.3), 0.3, ""),
        (make_row("liver", 1500, 5), make_metrics(), 0.95, ""),  # severe steatosis
        (make_row("gallbladder", None, None, "not found"), make_metrics(0.1, localizer_ml=5), None, ""),
        (make_row("spleen", None, None, "not found"), make_metrics(0.1, localizer_ml=20), None, ""),
        (
            make_row("left_adrenal_gland", None, None, "not found"),
            make_metrics(0.1, localizer_ml=2.5),
            None,
            "it is absent from the mask, but the localizer found it",
        ),
        (
            make_row("spleen", None, None, "not found"),
            make_metrics(0.1, localizer_ml=150),
            None,
            "it is absent from the mask, but the localizer found it",
        ),
    ],
)
def test_flag_organ_sets_predicted_dice_status_and_reason(row, metrics, predicted_dice, reason):
    flag = {"status": "doubtful", "reason": reason} if reason else {}
    assert flag_organ(row, metrics) == row | {"predicted_dice": predicted_dice} | flag


def test_assess_case_orders_by_severity():
    unflagged = [
        make_row("liver", 900, status="cut off"),
        make_row("gallbladder", None, None, "not found"),
        make_row("stomach", None, None, "not trained"),
    ]
    flagged = [flag_organ(make_row("spleen", 200), make_metrics(dice)) for dice in (0.7, 0.2)]
    results = [assess_case(unflagged, []), *(assess_case([*unflagged, row], []) for row in flagged)]
    results += [assess_case(unflagged, ["It lies prone."])]
    assert [result[:2] for result in results] == [
        ("ok", ""),
        ("review", "Doubtful spleen: predicted Dice 0.70 is under the limit of 0.80."),
        ("review", "Doubtful spleen: predicted Dice 0.20 is under the limit of 0.80."),
        ("review", "It lies prone."),
    ]
    priorities = [result.review_priority for result in results]
    assert sorted(set(priorities)) == priorities
