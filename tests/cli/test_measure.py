"""The measure command, on synthetic blocks with known volumes and densities."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from monai_ext.cli.main import main
from monai_ext.io.segments import write_seg_nrrd
from monai_ext.io.tables import read_csv
from monai_ext.io.volume import Volume
from tests.io.builders import save_nifti

AFFINE = nib.affines.from_matvec(np.diag([-2.0, 2.5, 4.0]), [60, -60, 30])
STATISTICS = ("volume_ml", "mean_hu", "median_hu", "sd_hu")


@pytest.fixture
def labels(tmp_path, monkeypatch):
    """Id 1 is 20x16x10 voxels. Over 5 mm inside it lie 16x12x8, of 100 and 120 HU. Its shell has 40."""
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).integers(-110, -90, (60, 48, 20), dtype=np.int16)
    labels = np.zeros(values.shape, np.uint8)
    labels[10:30, 8:24, 4:14], values[10:30, 8:24, 4:14] = 1, 40
    values[12:20, 10:22, 5:13], values[20:28, 10:22, 5:13] = 100, 120
    labels[40:43, 30:40, 16:], values[40:43, 30:40, 16:] = 6, 77
    save_nifti(tmp_path / "scans/case1_0000.nii.gz", values, AFFINE)
    return labels


def run_measure(*argv):
    assert main(["measure", "scans", *argv]) == 0
    return {row["organ"]: row for row in read_csv(argv[1])}


def assert_known_values(rows):
    spleen, liver = rows["spleen"], rows["liver"]
    # 1,664 voxels of 40 HU, and 768 each of 100 and 120.
    assert [float(spleen[name]) for name in STATISTICS] == pytest.approx([64, 73.6, 40, 35.65], abs=0.01)
    assert [float(spleen[f"core_{name}"]) for name in STATISTICS] == pytest.approx([30.72, 110, 110, 10])
    assert (liver["volume_ml"], liver["core_mean_hu"]) == ("2.4", "")
    assert (spleen["status"], liver["status"]) == ("ok", "cut off")


def test_measure_reorients_label_map(labels, tmp_path):
    (tmp_path / "masks").mkdir()
    nib.save(nib.Nifti1Image(labels, AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]]), "masks/case1.nii")
    rows = run_measure("masks", "table.csv")
    assert_known_values(rows)
    assert (rows["pancreas"]["volume_ml"], rows["pancreas"]["status"]) == ("", "not found")
    assert float(run_measure("masks", "table.csv", "--core_mm", "0")["spleen"]["core_volume_ml"]) == 64


def test_measure_reads_schemes_organ_files_and_seg_nrrd(labels, tmp_path):
    save_nifti(tmp_path / "other/case1.nii", labels * 7, AFFINE)
    assert_known_values(run_measure("other", "a.csv", "--scheme", "spleen=7,liver=42"))
    for organ, inside in (("spleen", labels == 1), ("liver", labels == 6), ("both", labels > 0)):
        save_nifti(tmp_path / f"split/case1/segmentations/{organ}.nii", inside.astype(np.uint8), AFFINE)
    assert_known_values(run_measure("split", "b.csv"))
    swapped = np.select([labels == 1, labels == 6], [2, 1]).astype(np.uint8)
    write_seg_nrrd(Volume(swapped, AFFINE), tmp_path / "drawn.seg.nrrd", ["liver", "spleen"])
    assert_known_values(run_measure("drawn.seg.nrrd", "c.csv"))


def test_measure_marks_duplicate_in_other_axis_order(labels, tmp_path):
    scan = nib.load("scans/case1_0000.nii.gz")
    nib.save(scan.as_reoriented([[2, -1], [0, 1], [1, -1]]), "scans/case2_0000.nii")
    save_nifti(tmp_path / "scans/case3_0000.nii", np.asarray(scan.dataobj) + 1, AFFINE)
    for index in (1, 2, 3):
        save_nifti(tmp_path / f"masks/case{index}.nii", labels, AFFINE)
    run_measure("masks", "table.csv", "--organs", "spleen")
    rows = [(row["duplicate_of"], row["case_status"]) for row in read_csv("table.csv")]
    assert rows == [("", ""), ("case1_0000", "review"), ("", "")]


def test_documented_filter_keeps_density_of_cut_off_organ(labels, tmp_path):
    pytest.importorskip("pandas")
    save_nifti(tmp_path / "masks/case1.nii", labels, AFFINE)
    run_measure("masks", "organs.csv", "--scheme", "spleen=1,aorta=6")
    page = (Path(__file__).parents[2] / "docs/cohort.md").read_text("utf-8")
    exec(page.split("```python")[1].split("```")[0], namespace := {})
    assert namespace["volumes"]["mean"].to_dict() == {"spleen": 64}
    assert namespace["densities"]["mean"].to_dict() == {"spleen": 73.6, "aorta": 77}


def test_measure_flags_implausible_volume(labels, tmp_path):
    save_nifti(tmp_path / "masks/case1.nii", np.where(labels == 1, 6, 0).astype(np.uint8), AFFINE)
    row = run_measure("masks", "table.csv")["liver"]
    assert (row["status"], row["reason"]) == ("doubtful", "volume 64 mL is below 700 mL")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["masks", "edited.csv"], "it is kept"),
        (["masks", "table.xlsx"], "ends in .csv"),
        (["masks", "table.csv", "--organs", "brain"], "No mask has brain"),
        (["masks", "table.csv", "--core_mm=-1"], "0 or more"),
        (["unmatched", "table.csv"], "Name each mask as its scan"),
        (["far/case1.nii", "table.csv"], "do not overlap"),
    ],
)
def test_measure_rejects_invalid_input_without_writing(labels, tmp_path, capsys, argv, message):
    save_nifti(tmp_path / "masks/case1.nii", labels, AFFINE)
    save_nifti(tmp_path / "unmatched/case2.nii", labels, AFFINE)
    save_nifti(tmp_path / "far/case1.nii", labels, AFFINE + 900 * np.eye(4, k=3))
    run_measure("masks", "edited.csv")
    (tmp_path / "edited.csv").write_text(edited := (tmp_path / "edited.csv").read_text() + "mine")
    assert main(["measure", "scans", *argv]) == 2 and message in capsys.readouterr().err
    assert (tmp_path / "edited.csv").read_text() == edited and not list(tmp_path.glob("table.*"))
