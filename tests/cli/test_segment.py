import json
import os
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pydicom
import pytest
import torch

from monai_ext.cli.main import main
from monai_ext.errors import InputError
from monai_ext.io.tables import read_csv
from monai_ext.networks.weights import read_weights
from tests.cli.builders import read_directory_bytes, read_uncompressed, read_voxels
from tests.io.builders import make_dicom_slices, save_dicom, save_nifti
from tests.runs import get_config_files, run_config

pytestmark = pytest.mark.slow

LIVER = 6


def test_subprocess_has_clean_stderr_and_minimal_imports(segment, phantom_run, tmp_path):
    argv = ["-X", "importtime", "-m", "monai_ext", "segment", "in/a.nii.gz", "own", "--bundle", phantom_run]
    process = subprocess.run([sys.executable, *argv], capture_output=True, text=True, check=True)
    assert all(line.startswith("import time:") for line in process.stderr.splitlines())
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    # `-X importtime` omits torch itself, which is loaded by `import_module`.
    assert "torch.nn" in imported and not imported & {"sympy", "scipy.stats", "matplotlib.figure"}
    assert [line.split()[0] for line in process.stdout.splitlines()][:3] == ["These", "organ", "spleen"]
    assert segment("in/a.nii.gz", "mask.nii.gz") == (
        0,
        process.stdout.replace("/own\n", "/mask.nii.gz\n"),
        "",
    )
    assert read_uncompressed(tmp_path / "own/a.nii.gz") == read_uncompressed(tmp_path / "mask.nii.gz")
    assert "6 liver 225 75 55" in (tmp_path / "mask.ctbl").read_text()
    assert '"liver"' in (tmp_path / "mask.itksnap.txt").read_text()


def test_rerun_recomputes_only_changed_cases(segment, phantom, phantom_run, tmp_path):
    assert "2 segmented" in segment("in", "in/$out#1")[1]
    (tmp_path / "in").rename(tmp_path / "2024")
    out = tmp_path / "2024/$out#1"
    assert "2 already done" in segment("2024", str(out))[1]
    (out / "previews/a.png").unlink()
    assert "1 segmented, 1 already done" in segment("2024", str(out))[1]
    save_nifti(tmp_path / "2024/a.nii.gz", phantom.array[:, :, 5:], phantom.affine)
    assert "1 segmented, 1 already done" in segment("2024", str(out))[1]
    assert nib.load(out / "a.nii.gz").shape[2] == phantom.array.shape[2] - 5
    (out / "b.nii.gz").unlink()
    assert "2 segmented" in segment("2024", str(out), "--precision", "float32")[1]
    assert "2 segmented" in segment("2024", "beside")[1]  # the earlier masks are not taken for scans


def test_rerun_detects_new_weights_and_unfinished_run(segment, phantom_run, tmp_path):
    run = shutil.copytree(phantom_run, tmp_path / "run")
    segment("in/a.nii.gz", "out", bundle=run)
    state = read_weights(run / "models/model.pt")
    next(tensor for name, tensor in state.items() if name.endswith("organ_head.bias")).add_(0.01)
    torch.save(state, run / "models/model.pt")
    assert "1 segmented" in segment("in/a.nii.gz", "out", bundle=run)[1]
    (run / "summary.json").unlink()
    assert "has not finished" in segment("in/a.nii.gz", "out", bundle=run)[1]
    record = json.loads((tmp_path / "out/records/a.json").read_bytes())
    assert "phantoms" in record["notes"][0] and "not finished" in record["notes"][1]
    assert record["model"]["phantoms"] and record["versions"]["torch"] == torch.__version__


@pytest.mark.parametrize(
    ("argv", "unmanaged_file", "message"),
    [
        (["in", "in"], None, "holds the input"),
        (["in/a.nii.gz", "in"], None, "is the input"),
        (["in/a.nii.gz", "in/../in/a.nii.gz"], None, "is the input"),
        (["in/a.nii.gz", "in/b.nii.gz"], None, "another program"),
        (["in/a.nii.gz", "out"], "out/a.nii.gz", "another program"),
        (["in/a.nii.gz", "out"], "out/volumes.csv", "another program"),
        (["in/a.nii.gz", "out"], "out/records/a.json", "another program"),
        (["in/a.nii.gz", "out"], "out", "is a file"),
        (["in", "mask.nii.gz"], None, "contains 2 scans"),
        (["in/a.nii.gz", "mask.nrrd"], None, "as NIfTI"),
        (["in/a.nii.gz", "mask.nii.gz", "--probabilities"], None, "Use an output directory"),
        (["in/a.nii.gz", "out", "--rtstruct"], None, "not a DICOM series"),
        (["in/a.nii.gz", "out", "--series", "2"], None, "not DICOM"),
        (["in", "out", "--organs", "liver,brain"], None, "Unknown organ 'brain'"),
        (["in", "out", "--precision", "half"], None, "Unknown precision"),
        (["in", "out", "--orientation", "LRS"], None, "'LRS' is not valid"),
        (["in", "out", "--device", "gpu"], None, "Unknown device"),
        (["in", "out", "--shard", "8/8"], None, "i from 0 to n - 1"),
        (["in/a.nii.gz", "mask.nii.gz", "--shard", "0/2"], None, "shards fill a results directory"),
        (["in", "out", "--jobs", "2", "--shard", "0/2"], None, "Omit --shard"),
        (["in", "out", "--jobs", "2", "--device", "cuda:1"], None, "Omit --device"),
        (["in", "out", "--slurm", "{}", "--shard", "0/2"], None, "Omit --shard"),
        (["in", "out", "--scheme", "amso"], None, "Unknown label scheme"),
        (["in", "out", "--scheme", "visceral"], None, "its own id below 256"),
        (["in", "out", "--scheme", "btcv", "--organs", "duodenum"], None, "no id for duodenum"),
        (["in", "out", "--pseudonym_key", "out/key"], None, "outside the results"),
        (["in", "out", "--pseudonym_key", "key"], "key", "at least 16 bytes"),
        (["in", "out", "--pseudonym_key", "key", "--dicom_seg"], None, "cannot be pseudonymized"),
        (["missing", "out"], None, "no such file"),
    ],
)
def test_segment_rejects_invalid_input_without_writing(segment, tmp_path, argv, unmanaged_file, message):
    if unmanaged_file:
        (tmp_path / unmanaged_file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / unmanaged_file).write_text("someone's work")
    before = read_directory_bytes(tmp_path)
    status, _, err = segment(*argv)
    assert status == 2 and message in err and len(err.splitlines()) == 1
    assert read_directory_bytes(tmp_path) == before


def test_segment_reports_missing_bundle_zip(segment):
    status, _, err = segment("in", "out", bundle="missing.zip")
    assert status == 2 and "missing.zip: no such file" in err


def test_damaged_itk_file_gives_one_line_error(segment, tmp_path):
    header = "NDims = 3\nDimSize = 9 9 9\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    (tmp_path / "cut.mha").write_text(header + "short")
    status, _, err = segment("cut.mha", "out")
    assert status == 1 and len(err.splitlines()) == 1


def test_segment_never_replaces_colliding_or_edited_mask(segment, tmp_path):
    segment("in/a.nii.gz", "out")
    (tmp_path / "in/b.nii.gz").rename(tmp_path / "a.nii.gz")
    before = read_directory_bytes(tmp_path)
    assert "another scan of that name" in segment("a.nii.gz", "out")[2]
    assert read_directory_bytes(tmp_path) == before
    image = nib.load(tmp_path / "out/a.nii.gz")
    nib.save(nib.Nifti1Image(read_voxels(tmp_path / "out/a.nii.gz") // 2, None, image.header), "out/a.nii.gz")
    before = read_directory_bytes(tmp_path)
    assert "1 corrected and remeasured" in segment("in/a.nii.gz", "out", "--organ_masks")[1]
    assert (tmp_path / "out/a.nii.gz").read_bytes() == before[tmp_path / "out/a.nii.gz"]


def test_segment_accepts_orientation_and_series(segment, phantom, tmp_path):
    save_nifti(tmp_path / "bare.nii", phantom.array, phantom.affine, qform_code=0, sform_code=0)
    save_dicom(tmp_path / "study", make_dicom_slices(phantom.array[:, :, 9:20], phantom.affine), prefix="A")
    save_dicom(
        tmp_path / "study", make_dicom_slices(phantom.array, phantom.affine, SeriesNumber=7), prefix="B"
    )
    assert "2 (11 slices), 7 (" in segment("study", "mask.nii.gz")[2]
    assert "has no series 3" in segment("study", "out", "--series", "3")[2]
    assert segment("study", "out", "--series", "7")[0] == 0
    assert segment("bare.nii", "mask.nii.gz", "--orientation", "RAS")[0] == 0
    (mask_path,) = (tmp_path / "out").glob("*.nii.gz")
    assert (read_voxels(mask_path) == LIVER).any() and (
        read_voxels(mask_path) != read_voxels("mask.nii.gz")
    ).mean() < 1e-4


def test_segment_writes_requested_outputs(segment, phantom, tmp_path):
    highdicom = pytest.importorskip("highdicom")
    slices = make_dicom_slices(phantom.array, phantom.affine)
    save_dicom(tmp_path / "ct", slices)
    extras = ["--organ_masks", "--probabilities", "--dicom_seg", "--rtstruct", "--seg_nrrd", "--no-preview"]
    status, _, err = segment("ct", "out", "--organs", "Liver,spleen", *extras)
    assert (status, err) == (0, "")
    out, mask = tmp_path / "out", read_voxels("out/ct.nii.gz")
    assert {str(path.relative_to(out)) for path in read_directory_bytes(out)} == {
        *("ct.nii.gz", "volumes.csv", "labels.ctbl", "labels.itksnap.txt", "records/ct.json"),
        *("cases.csv", "review.html", "records/shared.digests", ".monai_ext_written", "slicer/ct.seg.nrrd"),
        *(
            f"{kind}/ct/{organ}.nii.gz"
            for kind in ("organs", "probabilities")
            for organ in ("liver", "spleen")
        ),
        *("dicom/ct.seg.dcm", "dicom/ct.rtstruct.dcm"),
    }
    assert set(np.unique(mask)) == {0, 1, LIVER}
    np.testing.assert_array_equal(read_voxels(out / "organs/ct/liver.nii.gz"), mask == LIVER)
    probability = read_voxels(out / "probabilities/ct/liver.nii.gz")
    assert (mask[probability > 0.51] == LIVER).all() and probability[mask == LIVER].min() > 0.1
    assert 0.5 < probability.max() <= 1.000001
    segmentation = highdicom.seg.segread(out / "dicom/ct.seg.dcm")
    assert [item.SegmentLabel for item in segmentation.SegmentSequence] == ["spleen", "liver"]
    liver = segmentation.get_pixels_by_source_instance(
        [item.SOPInstanceUID for item in slices], segment_numbers=[2], assert_missing_frames_are_empty=True
    )
    np.testing.assert_array_equal(liver[..., 0].T, mask == LIVER)
    structures = pydicom.dcmread(out / "dicom/ct.rtstruct.dcm")
    assert [item.ROIName for item in structures.StructureSetROISequence] == ["spleen", "liver"]

    assert main(["score", "out", "out/ct.nii.gz", "scores.csv", "--organs", "liver"]) == 0
    assert [(row["case"], float(row["dice"])) for row in read_csv("scores.csv")] == [("ct", 1)]
    before = read_directory_bytes(out)
    segment("ct", "out")
    assert read_directory_bytes(out).keys() > before.keys() and (out / "organs/ct/stomach.nii.gz").exists()


def test_write_error_fails_only_its_case(segment, tmp_path, monkeypatch):
    def raise_disk_full(result, path):
        if path.stem == "a":
            raise OSError(28, "No space left on device")
        path.parent.mkdir()
        path.touch()

    monkeypatch.setattr("monai_ext.results.outputs.write_preview", raise_disk_full)
    status, _, err = segment("in", "out")
    assert (status, err) == (1, "error: 1 of 2 scans failed:\n  a: No space left on device.\n")
    assert {row["case"] for row in read_csv("out/volumes.csv")} == {"b"}
    assert [path.name for path in (tmp_path / "out").rglob("*.nii.gz")] == ["b.nii.gz"]


def test_inference_config_requires_scans_only_at_run_time(phantom_run):
    from monai.bundle import create_workflow

    files = get_config_files(phantom_run, "inference")
    assert create_workflow(config_file=files, workflow_type="inference").check_properties() == []
    with pytest.raises(InputError, match="--dataset_dir"):
        run_config(phantom_run, "inference")


def test_two_ranks_segment_uneven_batch(segment, phantom_run, tmp_path):
    (tmp_path / "in/ab.nii").touch()  # the second rank's only case
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--rdzv_backend=c10d"]
    launcher += ["--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]
    process = subprocess.run(
        [*launcher, "-m", "monai_ext", "segment", "in", "out", "--bundle", phantom_run, "--device", "cpu"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode != 0 and process.stderr.count("1 of 3 scans failed:\n  ab: ") == 1
    assert [row["case"] for row in read_csv("out/volumes.csv") if row["organ"] == "liver"] == ["a", "b"]
    assert "2 already done" in segment("in", "out")[1]
