"""A results directory across runs: failures, new scans, edits and concurrent commands."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest

from monai_ext.cli.main import main
from monai_ext.io.safe_write import acquire_lock
from monai_ext.io.tables import read_csv
from monai_ext.results import outputs
from monai_ext.zoo.export import pack_bundle
from tests.cli.builders import read_cases_table, read_directory_bytes, read_uncompressed, read_voxels
from tests.io.builders import make_dicom_slices, save_dicom, save_nifti

pytestmark = pytest.mark.slow

SPLEEN, LIVER = 1, 6
VOXEL_ML = 5.0 * 5.5 * 8.0 / 1000


def edit_mask(path, change):
    """Apply `change` and save as an editor does: with the geometry, but no header extension."""
    mask = read_voxels(path).copy()
    change(mask)
    nib.save(nib.Nifti1Image(mask.astype(np.int16), nib.load(path).affine), path)
    return mask


def halve_liver(mask):
    lower_half = mask[:, :, : int(np.nonzero(mask == LIVER)[2].mean())]
    lower_half[lower_half == LIVER] = 0


def test_cases_table_lists_source_and_series(segment, phantom, tmp_path):
    save_dicom(tmp_path / "in/site/p1", make_dicom_slices(phantom.array + 1, phantom.affine, SeriesNumber=7))
    save_nifti(tmp_path / "in/duplicate.nii.gz", phantom.array, phantom.affine)
    shutil.copyfile(tmp_path / "in/a.nii.gz", tmp_path / "in/duplicate.nii.gz")
    (tmp_path / "in/photo.png").write_bytes(b"x")
    assert segment("in", "out")[0] == 0
    rows = read_cases_table()
    assert [(row["source"], row["series"]) for row in rows.values()] == [
        *(("a.nii.gz", ""), ("b.nii.gz", ""), ("duplicate.nii.gz", ""), ("site/p1", "7"))
    ]
    assert rows["a"]["spacing_mm"] == "5x5.5x8" and len(rows["a"]["model"]) == 12
    assert float(rows["a"]["liver_ml"]) == pytest.approx(
        (read_voxels("out/a.nii.gz") == LIVER).sum() * VOXEL_ML
    )
    assert (
        rows["duplicate"]["status"] == "review" and "same scan as the case a." in rows["duplicate"]["reason"]
    )
    assert [row["source"] for row in read_csv("out/skipped.csv")] == ["photo.png"]


def test_scan_in_other_formats_is_marked_as_duplicate(segment, phantom, tmp_path):
    save_nifti(tmp_path / "in/uncompressed.nii", phantom.array, phantom.affine)
    save_dicom(tmp_path / "in/series", make_dicom_slices(phantom.array, phantom.affine))
    shutil.make_archive(tmp_path / "in/zipped", "zip", tmp_path / "in/series")
    assert segment("in", "out", "--no-preview")[0] == 0
    expected = {"a": "", "b": "", "series": "a", "uncompressed": "a", "zipped": "a"}
    flagged = {
        name for name, row in read_cases_table().items() if "same scan as the case a." in row["reason"]
    }
    assert flagged == {"series", "uncompressed", "zipped"}
    assert main(["measure", "in", "out", "table.csv", "--organs", "liver"]) == 0
    assert {row["case"]: row["duplicate_of"] for row in read_csv("table.csv")} == expected


def test_failure_supersedes_success_until_fixed(segment, tmp_path):
    segment("in", "out")
    valid_bytes, first = (tmp_path / "in/a.nii.gz").read_bytes(), read_cases_table()
    (tmp_path / "in/a.nii.gz").write_bytes(valid_bytes[:4000])
    (tmp_path / "in/c.nii").touch()
    assert segment("in", "out")[0] == 1
    a, c = read_cases_table()["a"], read_cases_table()["c"]
    assert (a["status"], a["liver_ml"], c["status"]) == ("failed", "", "failed")
    assert a["reason"].startswith("in/a.nii.gz: is truncated") and "earlier run" in a["reason"]
    assert {row["case"] for row in read_csv("out/volumes.csv")} == {"b"}
    segment("in/b.nii.gz", "out")
    assert read_cases_table()["a"] == a
    (tmp_path / "in/a.nii.gz").write_bytes(valid_bytes)
    (tmp_path / "in/c.nii").unlink()
    assert "2 already done" in segment("in", "out")[1] and read_cases_table() == first


def test_name_collision_fails_without_replacing_case(segment, phantom, tmp_path):
    segment("in", "out")
    first = read_cases_table()
    for name, start in (("a", 1), ("c", 2)):
        save_nifti(tmp_path / f"more/{name}.nii.gz", phantom.array[:, :, start:], phantom.affine)
    for _ in range(2):
        segment("more", "out")
        (failed,) = [row for row in read_cases_table().values() if row["status"] == "failed"]
        assert read_cases_table()["a"] == first["a"] and "another scan of that name" in failed["reason"]


def test_case_keeps_name_when_input_grows_and_moves(segment, phantom, tmp_path):
    input_dir, names = tmp_path / "incoming", []
    for index, relative_path in enumerate(["p1/study1", "p2/study1", "p2/study2"]):
        save_dicom(input_dir / relative_path, make_dicom_slices(phantom.array + index, phantom.affine))
        assert "1 segmented" in segment(input_dir.name, "out", "--no-preview")[1]
        assert len(read_cases_table()) == index + 1 and set(names) < read_cases_table().keys()
        names, input_dir = list(read_cases_table()), input_dir.rename(tmp_path / f"moved{index}")
    assert sorted(row["source"] for row in read_cases_table().values()) == [
        "p1/study1",
        "p2/study1",
        "p2/study2",
    ]


def test_detached_header_is_recomputed_when_data_changes(segment, phantom, tmp_path):
    header = "NDims = 3\nDimSize = {} {} {}\nElementSpacing = 5 5.5 8\nElementType = MET_SHORT\n"
    (tmp_path / "ct.mhd").write_text(header.format(*phantom.array.shape) + "ElementDataFile = other.bin\n")
    for shift, expected in ((0, "1 segmented"), (0, "1 already done"), (1, "1 segmented")):
        (tmp_path / "other.bin").write_bytes((phantom.array + shift).astype("<i2").tobytes("F"))
        assert expected in segment("ct.mhd", "out", "--orientation", "RAS")[1]


def test_specified_orientation_persists_per_scan(segment, phantom, tmp_path):
    save_nifti(tmp_path / "in/site/c.nii", phantom.array[::-1], phantom.affine)
    segment("in", "out")
    assert segment("in/site/c.nii", "out", "--orientation", "LAS")[0] == 0
    assert (
        "3 already done" in segment("in", "out")[1] and read_cases_table()["site_c"]["source"] == "site/c.nii"
    )
    assert "3 segmented" in segment("in", "out", "--organ_masks")[1]
    assert "3 already done" in segment("in", "out")[1]
    np.testing.assert_allclose(nib.load("out/site_c.nii.gz").affine, phantom.affine, atol=1e-4)
    assert (read_voxels("out/site_c.nii.gz")[::-1] != read_voxels("out/a.nii.gz")).mean() < 1e-4


def test_edited_mask_is_kept_and_remeasured(segment, phantom, tmp_path):
    segment("in", "out", "--organ_masks")
    mask = edit_mask("out/a.nii.gz", lambda mask: mask.__setitem__(mask == SPLEEN, 0))
    corrected, preview = (
        (tmp_path / "out/a.nii.gz").read_bytes(),
        (tmp_path / "out/previews/a.png").read_bytes(),
    )
    assert "1 corrected and remeasured, 1 already done" in segment("in", "out")[1]
    row = read_cases_table()["a"]
    assert row["spleen_ml"] == "" and "corrected" in row["reason"] and "spleen" not in row["reason"]
    assert float(row["liver_ml"]) == pytest.approx((mask == LIVER).sum() * VOXEL_ML)
    assert not read_voxels("out/organs/a/spleen.nii.gz").any()
    assert (tmp_path / "out/previews/a.png").read_bytes() != preview
    assert "1 segmented, 1 already done" in segment("in", "out", "--precision", "float32")[1]
    save_nifti(tmp_path / "in/a.nii.gz", phantom.array + 1, phantom.affine)
    assert "its scan has changed since" in segment("in", "out")[2]
    assert (tmp_path / "out/a.nii.gz").read_bytes() == corrected


def test_edited_mask_file_and_color_table_are_kept(segment, tmp_path):
    segment("in/a.nii.gz", "mask.nii.gz")
    colors = (tmp_path / "mask.ctbl").read_text().replace("225 75 55", "1 2 3")
    (tmp_path / "mask.ctbl").write_text(colors)
    assert segment("in/b.nii.gz", "mask.nii.gz")[0] == 0 and (tmp_path / "mask.ctbl").read_text() == colors
    image = nib.load("mask.nii.gz")
    nib.save(nib.Nifti1Image(read_voxels("mask.nii.gz") // 2, None, image.header), "mask.nii.gz")
    before = read_directory_bytes(tmp_path)
    assert (
        "it is kept" in segment("in/a.nii.gz", "mask.nii.gz")[2] and read_directory_bytes(tmp_path) == before
    )


def test_edited_tables_are_backed_up_only_when_outdated(segment, tmp_path):
    segment("in/a.nii.gz", "out")
    edits = {tmp_path / "out" / name for name in ("volumes.csv", "cases.csv", "labels.ctbl")}
    for path in edits:
        path.write_text("\ufeffmy remark\n" + path.read_text("utf-8"), "utf-8")
    before = {path: path.read_bytes() for path in edits}
    segment("in/a.nii.gz", "out")
    assert before.items() <= read_directory_bytes(tmp_path).items()
    assert "were moved to" in segment("in", "out")[1] and list(read_cases_table()) == ["a", "b"]
    (backup_dir,) = (tmp_path / "out").glob("earlier_*")
    assert {path.name for path in backup_dir.iterdir()} == {"volumes.csv", "cases.csv"}
    assert set(before.values()) <= set(read_directory_bytes(tmp_path).values())


def test_narrower_rerun_keeps_existing_outputs(segment, tmp_path):
    segment("in/a.nii.gz", "out", "--organ_masks")
    before = read_directory_bytes(tmp_path)
    assert "1 already done" in segment("in/a.nii.gz", "out", "--organs", "liver", "--no-preview")[1]
    assert read_directory_bytes(tmp_path) == before
    kept = {path: read_uncompressed(path) for path in before if path.suffix in (".gz", ".png", ".csv")}
    assert "1 segmented" in segment("in/a.nii.gz", "out", "--organs", "liver", "--probabilities")[1]
    assert kept == {path: read_uncompressed(path) for path in kept}


def test_segment_rejects_conflicting_label_ids(segment, tmp_path):
    segment("in/a.nii.gz", "out")
    record = json.loads((tmp_path / "out/records/a.json").read_bytes())
    record["organs"][0]["organ"] = "liver"
    (tmp_path / "out/records/a.json").write_text(json.dumps(record))
    before = read_directory_bytes(tmp_path)
    assert "id 1 is liver; here it would be spleen" in segment("in/b.nii.gz", "out")[2]
    assert read_directory_bytes(tmp_path) == before


def test_format_1_records_are_listed_and_resumed(segment, tmp_path):
    segment("in", "out")
    out = tmp_path / "out"
    for path in out.glob("records/*.json"):
        record = json.loads(path.read_bytes())
        old = {key: record[key] for key in ("case", "notes", "model", "versions", "scan", "files")}
        old["organs"] = [{**row, "volume_ml": row["volume_ml"] or 0.0} for row in record["organs"][:8]]
        old["model"]["monai_ext"] = "0.2.0"
        path.write_text(json.dumps(old | {"format_version": 1}))
    for name in ("cases.csv", "review.html", ".monai_ext_written", "records/shared.digests"):
        (out / name).unlink()
    table = (out / "volumes.csv").read_bytes()
    assert "1 segmented" in segment("in/a.nii.gz", "out")[1]
    a, b = read_cases_table().values()
    assert a["aorta_status"] and not b["aorta_status"] and b["liver_ml"] and "did not check" in b["reason"]
    assert "0.0" not in b.values() and table in read_directory_bytes(out).values()


def test_segment_rejects_locked_directory(segment, tmp_path):
    with acquire_lock(tmp_path / "out/.monai_ext_busy", "busy"):
        status, _, err = segment("in", "out")
        assert status == 3 and "another command" in err and len(read_directory_bytes(tmp_path / "out")) == 1
    assert segment("in", "out")[0] == 0


def test_moved_directory_aborts_batch(segment, tmp_path, monkeypatch):
    def move_directory_during_second_case(result, path):
        if path.stem == "b":
            (tmp_path / "out").rename(tmp_path / "moved")
        write_preview(result, path)

    write_preview = outputs.write_preview
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "write_preview", move_directory_during_second_case)
        status, _, err = segment("in", "out")
    assert status == 3 and "was moved or deleted" in err and not read_directory_bytes(tmp_path / "out")
    assert "1 segmented, 1 already done" in segment("in", "moved")[1]


def test_failed_export_keeps_other_outputs(segment, monkeypatch):
    def raise_error(result, path):
        raise ValueError("a bad tag")

    with monkeypatch.context() as patch:
        patch.setattr(outputs, "write_slicer_mask", raise_error)
        status, _, err = segment("in/a.nii.gz", "out", "--seg_nrrd")
    assert status == 1 and "The mask was kept" in err and read_voxels("out/a.nii.gz").any()
    assert read_cases_table()["a"]["status"] == "review" and "a bad tag" in read_cases_table()["a"]["reason"]
    assert "1 segmented" in segment("in/a.nii.gz", "out", "--seg_nrrd")[1]
    assert "a bad tag" not in read_cases_table()["a"]["reason"]


def test_segment_writes_single_seg_nrrd(segment):
    for output in ("mask.seg.nrrd", "mask.seg.nrrd", "mask.nii.gz"):
        assert segment("in/a.nii.gz", output)[0] == 0
    assert main(["score", "mask.seg.nrrd", "mask.nii.gz", "scores.csv", "--organs", "liver"]) == 0
    assert float(read_csv("scores.csv")[0]["dice"]) == 1


def test_segment_loads_packed_bundle(segment, phantom_run, tmp_path):
    archive = pack_bundle(phantom_run, tmp_path / "release", "mine")
    segment("in/a.nii.gz", "run.nii.gz")
    assert segment("in/a.nii.gz", "zip.nii.gz", bundle=archive)[0] == 0
    np.testing.assert_array_equal(read_voxels("zip.nii.gz"), read_voxels("run.nii.gz"))
    archive.write_bytes(archive.read_bytes()[:-99])
    assert "zip is damaged" in segment("in/a.nii.gz", "zip.nii.gz", bundle=archive)[2]


def test_measure_uses_records_of_results_directory(segment, tmp_path, capfd):
    (tmp_path / "in/c.nii").touch()
    segment("in", "out")
    mask = edit_mask("out/a.nii.gz", halve_liver)
    assert main(["measure", "in", "out", "table.csv", "--organs", "liver"]) == 1
    assert "1 of 3 cases were not measured" in capfd.readouterr().err
    a, b, c = read_csv("table.csv")
    assert float(a["volume_ml"]) == pytest.approx((mask == LIVER).sum() * VOXEL_ML)
    assert "1 corrected and remeasured" in segment("in", "out")[1]
    assert (a["status"], a["case_status"]) == (
        read_cases_table()["a"]["liver_status"],
        read_cases_table()["a"]["status"],
    )
    assert (b["volume_ml"], b["status"]) == (
        read_cases_table()["b"]["liver_ml"],
        read_cases_table()["b"]["liver_status"],
    )
    assert c["status"] == "failed" and "is empty" in c["reason"]


def test_large_organs_alone_skip_refinement_pass(segment):
    for output, flags in {
        "full": (),
        "coarse": ("--no-close_up",),
        "large": ("--organs", "liver,spleen"),
    }.items():
        assert segment("in/a.nii.gz", f"{output}.nii.gz", *flags)[0] == 0
    assert segment("in/a.nii.gz", "mixed.nii.gz", "--organs", "liver,aorta")[0] == 0
    full, coarse, large, mixed = (
        read_voxels(f"{name}.nii.gz") == LIVER for name in ("full", "coarse", "large", "mixed")
    )
    assert (large == coarse).all() and (mixed == full).all() and (coarse != full).any()
