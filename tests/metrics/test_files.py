import numpy as np
import pytest

from monai_ext.errors import InputError
from monai_ext.metrics.cases import score_case
from monai_ext.metrics.files import read_scores, summarise, write_scores

HEADER = (
    "case,organ,dice,recall,precision,avg_hausdorff_mm,hd95_mm,surface_dice,status,protocol,reference_ml,"
    "prediction_ml,volume_error_ml,trimap_dice_1_mm,trimap_dice_2_mm,trimap_dice_3_mm,trimap_dice_5_mm,"
    "trimap_dice_7_mm,trimap_dice_10_mm"
)


def score_two_cases(**settings):
    reference = np.zeros((3, 4, 12), np.uint8)
    reference[0, 0, 0], reference[2, 2, 2] = 1, 2
    organs = {"spleen": 1, "liver": 2, "gallbladder": 3}
    return [
        *score_case("=1+1", reference, reference, (1, 1, 1), organs, **settings),
        *score_case("0024", reference * (reference == 1), reference, (1, 1, 1), organs, **settings),
    ]


@pytest.mark.parametrize("protocol", ["native", "paper"])
def test_write_scores_round_trips_with_stable_columns(tmp_path, protocol):
    rows = score_two_cases(box=np.array([[0, 0, 0], [3, 4, 12]]), protocol=protocol)
    write_scores(tmp_path / "scores.csv", rows)

    header, first, *_ = (tmp_path / "scores.csv").read_text().splitlines()
    assert header.startswith(HEADER)
    assert first.startswith("'=1+1,spleen,1.0,")
    assert read_scores(tmp_path / "scores.csv") == [pytest.approx(row, abs=1e-6) for row in rows]


def test_summarise_includes_false_negatives_in_means():
    lines = {line.split()[0]: line.split()[1:] for line in summarise(score_two_cases()).splitlines()}
    assert lines["liver"] == ["2", "0.500", "0.500", "6.500", "6.500", "1", "0"]
    assert lines["gallbladder"] == ["0", "-", "-", "-", "-", "0", "0"]
    assert lines["mean"] == ["2", "0.750", "0.750", "3.250", "3.250", "1", "0"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hd95_mm", "hd", "no column 'hd95_mm'"),
        ("13.0", "nan", "'nan'"),
        ("13.0", "far", "'far'"),
        ("0024,liver", "Total,", "row of totals"),
    ],
)
def test_read_scores_rejects_corrupt_file(tmp_path, old, new, message):
    path = tmp_path / "scores.csv"
    write_scores(path, score_two_cases())
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_scores(path)
