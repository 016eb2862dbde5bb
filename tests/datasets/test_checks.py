import shutil

import nibabel as nib
import numpy as np
import pytest

from monai_ext.cli.main import main
from monai_ext.datasets.checks import check_data
from monai_ext.datasets.discovery import load_dataset
from monai_ext.datasets.schemes import SCHEMES
from monai_ext.io.tables import read_csv
from tests.datasets import builders


@pytest.mark.slow
def test_check_summarizes_valid_dataset(tmp_path, capsys):
    builders.write_decathlon(tmp_path / "data", ["=1+1", "$a_$"], builders.BTCV_IDS)
    output_dir = tmp_path / "out"
    assert (
        main(
            [
                "check",
                str(tmp_path / "data"),
                "--output_dir",
                str(output_dir),
                "--organs",
                "liver,spleen,duodenum",
            ]
        )
        == 0
    )
    printed = " ".join(capsys.readouterr().out.split())
    # 360 and 36 voxels of 30 cubic millimeters.
    assert "liver 2/2 10.8 90.9% spleen 2/2 1.1 9.1% duodenum not annotated" in printed
    assert "median 2x3x5" in printed and "Warnings" not in printed
    assert "'=1+1" in (output_dir / "cases.csv").read_text()
    assert [(row["liver_ml"], row["duodenum_ml"]) for row in read_csv(output_dir / "cases.csv")] == [
        ("10.8", "")
    ] * 2
    assert {path.name for path in output_dir.glob("*.png")} == {"contact_sheet_001.png", "occupancy.png"}


@pytest.mark.slow
def test_check_lists_every_error(tmp_path, capsys):
    data, output_dir = tmp_path / "data", tmp_path / "out"
    entries = builders.write_decathlon(data, "abcde")
    builders.write_decathlon(data, "abcde", training=entries[:4], validation=entries[4:])
    shutil.copy(data / "imagesTr/a.nii.gz", data / "imagesTr/e.nii.gz")
    (data / "labelsTr/b.nii.gz").unlink()
    (data / "imagesTr/c.nii.gz").write_bytes(b"broken")
    builders.save_array(data / "labelsTr/d.nii.gz", np.flip(builders.make_label_array(), 0))
    assert main(["check", str(data), "--output_dir", str(output_dir)]) == 1
    printed = capsys.readouterr()
    for message in ("b.nii.gz: is listed", "c.nii.gz: is truncated", "e.nii.gz: is the same scan"):
        assert message in printed.err
    assert "d.nii.gz: " in printed.err and "lie on fat or air" in printed.err
    assert [row["kind"] for row in read_csv(output_dir / "findings.csv")] == ["problem"] * 4


def run_check(tmp_path, *flags):
    return main(["check", str(tmp_path / "data"), "--output_dir", str(tmp_path / "out"), *flags])


@pytest.mark.slow
def test_check_warns_of_one_mirrored_case_and_rejects_majority(tmp_path, capsys):
    builders.write_decathlon(tmp_path / "data", "abc")
    for seed, (name, status) in enumerate([("a", 0), ("b", 1)]):
        builders.save_array(
            tmp_path / f"data/imagesTr/{name}.nii.gz", np.flip(builders.make_scan_array(seed), 0)
        )
        builders.save_array(
            tmp_path / f"data/labelsTr/{name}.nii.gz", np.flip(builders.make_label_array(), 0)
        )
        assert run_check(tmp_path) == status
        printed = "".join(capsys.readouterr())
        assert f"{name}.nii.gz: the spleen lies to the right of the liver" in printed
        assert "No problems found" not in printed


@pytest.mark.slow
def test_check_rejects_shifted_label_origin(tmp_path, capsys):
    builders.write_decathlon(tmp_path / "data", "ab")
    shifted = builders.AFFINE @ nib.affines.from_matvec(np.eye(3), (0, 0, 1))
    nib.save(nib.Nifti1Image(builders.make_label_array(), shifted), tmp_path / "data/labelsTr/b.nii.gz")
    assert run_check(tmp_path) == 1
    assert "b.nii.gz: has its scan's size, but its header puts it 5 mm away" in capsys.readouterr().err


@pytest.mark.slow
def test_check_preserves_user_table(tmp_path, capsys):
    builders.write_decathlon(tmp_path / "data", "a")
    table = tmp_path / "out/cases.csv"
    table.parent.mkdir()
    table.write_text("patient,age\n")
    assert run_check(tmp_path) == 2 and "cases.csv: was made or changed" in capsys.readouterr().err
    assert [path.read_text() for path in table.parent.iterdir()] == ["patient,age\n"]

    table.unlink()
    assert run_check(tmp_path) == 0
    table.write_text("user notes")
    assert run_check(tmp_path) == 0
    assert [path.read_text() for path in table.parent.glob("earlier_*/*")] == ["user notes"]


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "is_valid"), [("btcv", True), ("ours", False), ("amos", False)])
def test_check_data_accepts_real_labels_only_with_their_scheme(real_data, scheme, is_valid):
    items = load_dataset(real_data / "btcv", list(SCHEMES["btcv"].ids), scheme).training[:2]
    assert (not check_data(items, list(SCHEMES["btcv"].ids)).errors) == is_valid


def test_check_reports_label_merged_into_organ(tmp_path, capsys):
    builders.write_decathlon(
        tmp_path / "data", "a", (0, 0, 0, 0, 0, 1, 0, 0), labels={"1": "liver", "2": "cancer"}
    )
    assert run_check(tmp_path) == 0
    assert "cancer_ml" in (tmp_path / "out/cases.csv").read_text()
    assert run_check(tmp_path, "--organs", "liver") == 0
    message = "cancer: annotated, but merged into liver unless listed in --organs"
    assert message in capsys.readouterr().out
    assert [row["finding"] for row in read_csv(tmp_path / "out/findings.csv")] == [message]
