import numpy as np
import pytest

from monai_ext.datasets.bboxes import read_bboxes
from monai_ext.datasets.cases import read_case
from monai_ext.datasets.discovery import load_dataset
from monai_ext.errors import InputError
from monai_ext.organs import PAPER_ORGANS
from tests.datasets import builders

HEADER = (
    "id,publisher,data set,original_id,extent_ant,extent_post,extent_left,extent_right,extent_inf,extent_sup"
)
# The blocks span RAS indices 2:22, 2:17, 1:12 of (24, 20, 12). The row with `id` 7 is another case.
ROWS = "7,TCIA,Pancreas-CT,0007,0,5,0,5,0,5\n50,Synapse,BeyondTheCranialVault,0007,3,18,1,22,1,12\n"
PUBLISHED = HEADER.replace("right,", "right") + "\n" + ROWS
REPAIRED = f"{HEADER}\n{ROWS},,,,,,,,,\n".replace("0007", "7").replace("\n", "\r\n")
SPREADSHEET = "\ufeffBoxes\n" + REPAIRED.replace(",", ";").replace("18", "1.8E+01").replace("22", "22,0")


def read_case_with_table(directory, table, axes="LAS"):
    builders.save_pair(
        directory / "img0007.nii.gz",
        directory / "label_btcv_multiorgan/label0007.nii.gz",
        builders.GIBSON_IDS,
        axes,
    )
    (directory / "cropping.csv").write_bytes(table.encode())
    return read_case(load_dataset(directory, PAPER_ORGANS).training[0], PAPER_ORGANS)


@pytest.mark.parametrize("table", [PUBLISHED, REPAIRED, SPREADSHEET], ids=["published", "repaired", "saved"])
@pytest.mark.parametrize("axes", ["LAS", "LPS", "IRP"])
def test_read_case_reorients_bbox(tmp_path, table, axes):
    mask = np.zeros(builders.SHAPE, np.uint8)
    mask[2:23, 2:17, 1:12] = 1
    voxels = np.argwhere(builders.reorient_array(mask, axes).dataobj)
    np.testing.assert_array_equal(
        read_case_with_table(tmp_path, table, axes).box, [voxels.min(0), voxels.max(0) + 1]
    )


@pytest.mark.parametrize(
    ("bounds", "cause"),
    [
        ("6,36,2,44,1,12", "misses"),
        ("0,2,0,2,0,2", "misses"),
        ("18,3,1,22,1,12", "line 3: the box is empty"),
        ("3,x,1,22,1,12", "line 3: extent_post"),
        ("3,18,1,22,1", "line 3 has 9 cells"),
        ("3,18,1,22,1,12\n51,Synapse,x,7,4,18,1,22,1,12", "line 4: a second box"),
    ],
)
def test_read_case_rejects_invalid_bbox_rows(tmp_path, bounds, cause):
    with pytest.raises(InputError, match=rf"cropping\.csv.*{cause}"):
        read_case_with_table(tmp_path, PUBLISHED.replace("3,18,1,22,1,12", bounds))


def test_read_bboxes_parses_published_file(real_data):
    boxes = read_bboxes(real_data / "cropping.published.csv")
    assert [publisher for publisher, _ in boxes] == ["tcia"] * 43 + ["synapse"] * 47
    assert boxes["tcia", 2] == [[84, 80, 26], [462, 359, 195]]
