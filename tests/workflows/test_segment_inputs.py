"""Every kind of input, as one batch through the command and through the config."""

import contextlib
import io
import json

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.processing import resample_from_to
from pydicom import uid

from monai_ext.cli.main import main
from monai_ext.datasets.phantoms import make_phantom
from monai_ext.errors import InputError
from monai_ext.io.safe_write import MANIFEST_NAME
from monai_ext.io.tables import read_csv
from monai_ext.metrics.organ import compute_dice
from tests.cli.builders import read_uncompressed
from tests.io.builders import (
    convert_to_enhanced,
    encode_slices,
    make_dicom_slices,
    save_dicom,
    save_nifti,
    zip_directory,
)
from tests.runs import run_config

pytestmark = pytest.mark.slow

LIVER = 6
SAME_GRID = (
    *("=1+1", "<b> é#1", "forms", "meters", "scaled", "nrrd", "mha", "outliers", "windowed"),
    *("p1_ct", "p2_ct", "dicom", "zipped", "rle", "enhanced", "two_series2", "two_series5"),
)
REJECTED = {
    "unoriented": "--orientation",
    "time_series": "time series",
    "one_slice": "one slice",
    "truncated": "truncated",
    "truncated_mha": "truncated",
    "empty": "is empty",
    "unit_range": "not Hounsfield",
    "offset": "1024",
    "absurd": "above the limit",
    "lost_slices": "slices are lost: 8 hold no numbers",
    "blank_slices": "slices are lost: 2 are blank",
    "too_wide": "spacing of 15x16.5x24 mm fits no patient",
    "gap": "gap",
    "conflict": "different images",
    "mr": "modality is MR",
}


def write_images(directory, values, affine):
    clean = save_nifti(directory / "clean.nii.gz", values, affine)
    for name in ("=1+1.nii", "<b> é#1.NII.GZ", "p1/ct.nii", "p2/ct.nii"):
        save_nifti(directory / name, values, affine)
    nib.save(nib.load(clean).as_reoriented([[2, -1], [0, 1], [1, -1]]), directory / "rotated.nii")
    rotation = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.04, 0.02, 0.03) + 1e-3 * np.eye(3, k=1))
    save_nifti(directory / "oblique.nii", values, rotation @ affine)
    save_nifti(directory / "forms.nii", values, affine, qoffset_x=500, qform_code=1)
    save_nifti(directory / "meters.nii", values, np.diag([1e-3, 1e-3, 1e-3, 1]) @ affine, xyzt_units=1)
    stored = (values[..., None] + 1024.0) * 2
    save_nifti(directory / "scaled.nii", stored, affine, scl_slope=0.5, scl_inter=-1024)
    outliers = np.where(values < -900, -3024, np.where(values > 400, 30000, values)).astype(np.float32)
    outliers[0, 0, :3] = np.nan
    save_nifti(directory / "outliers.nii", outliers, affine)
    save_nifti(directory / "windowed.nii", values.clip(-125, 275), affine)
    for suffix in ("nrrd", "mha"):
        sitk.WriteImage(sitk.ReadImage(clean), directory / f"{suffix}.{suffix}")
    air = ((0, 0), (0, 0), (100, 120))
    lowered = affine @ nib.affines.from_matvec(np.eye(3), [0, 0, -100])
    save_nifti(directory / "long.nii", np.pad(values, air, constant_values=-1000), lowered)

    save_nifti(directory / "unoriented.nii", values, affine, qform_code=0, sform_code=0)
    save_nifti(directory / "time_series.nii", np.stack([values, values], -1), affine)
    save_nifti(directory / "one_slice.nii", values[:, :, 40:41], affine)
    (directory / "truncated.nii.gz").write_bytes(clean.read_bytes()[:5000])
    (directory / "truncated_mha.mha").write_bytes((directory / "mha.mha").read_bytes()[:5000])
    (directory / "empty.nii").touch()
    save_nifti(directory / "unit_range.nii", (values.clip(-125, 275) + 125) / 400, affine)
    save_nifti(directory / "offset.nii", values + 1024, affine)
    for name, lost, value in (("lost_slices", 8, np.nan), ("blank_slices", 2, 0)):
        corrupted = values.astype(np.float32)
        corrupted[:, :, 30 : 30 + lost] = value
        save_nifti(directory / f"{name}.nii", corrupted, affine)
    save_nifti(directory / "too_wide.nii", values, affine @ np.diag([3, 3, 3, 1]))
    save_nifti(directory / "absurd.nii", values, affine, dim=[3, 30000, 30000, 30000, 1, 1, 1, 1])


def write_series(directory, values, affine):
    slices = make_dicom_slices(values, affine)
    save_dicom(directory / "dicom/study/ct", slices + slices[:1])
    save_dicom(
        directory / "dicom/study/scout", make_dicom_slices(values[:, :, :1], affine, **get_scout_tags(slices))
    )
    (directory / "dicom/notes.txt").write_text("not an image")
    zip_directory(directory / "dicom", directory / "zipped.zip")
    unsigned = make_dicom_slices((values + 1024).astype(np.uint16), affine, RescaleIntercept=-1024)
    save_dicom(directory / "rle", encode_slices(unsigned, uid.RLELossless))
    save_dicom(directory / "enhanced", convert_to_enhanced(make_dicom_slices(values, affine)))
    for number in (2, 5):
        save_dicom(
            directory / "two", make_dicom_slices(values, affine, SeriesNumber=number), prefix=f"S{number}_"
        )
    sheared = affine.copy()
    sheared[1:3, 1] = affine[1, 1] * np.array([np.cos(0.08), np.sin(0.08)])
    save_dicom(directory / "tilted", make_dicom_slices(values, sheared))

    thin = values[:, :, :8]
    save_dicom(directory / "gap", [item for k, item in enumerate(make_dicom_slices(thin, affine)) if k != 4])
    slices = make_dicom_slices(thin, affine)
    other = make_dicom_slices(thin + 9, affine, SeriesInstanceUID=slices[0].SeriesInstanceUID)
    save_dicom(directory / "conflict", slices + other[:1])
    save_dicom(directory / "mr", make_dicom_slices(thin, affine, Modality="MR"))


def get_scout_tags(slices):
    return {"StudyInstanceUID": slices[0].StudyInstanceUID, "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}


@pytest.fixture(scope="module")
def batch(tmp_path_factory, phantom_run):
    """The root directory, the reference labels, and the command's stdout and stderr."""
    root = tmp_path_factory.mktemp("batch")
    scan, labels = make_phantom(100, spacing=(5.0, 5.5, 8.0))
    write_images(root / "in", scan.array, scan.affine)
    write_series(root / "in", scan.array, scan.affine)
    middle = int(np.nonzero(labels == LIVER)[2].mean())
    save_nifti(root / "in/lower_part.nii", scan.array[:, :, :middle], scan.affine)
    save_nifti(
        root / "in/no_abdomen.nii",
        np.where(scan.array > 300, 700, -1000).astype("i2") - (scan.array % 7),
        scan.affine,
    )
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(["segment", str(root / "in"), str(root / "out"), "--bundle", str(phantom_run)])
    assert status == 1
    return root, labels, out.getvalue(), err.getvalue()


def read_mask(root, name, directory="out"):
    return np.asarray(nib.load(root / directory / f"{name}.nii.gz").dataobj)


def test_segment_mask_is_independent_of_storage_format(batch):
    root, labels, _, _ = batch
    clean = read_mask(root, "clean")
    assert compute_dice(clean == LIVER, labels == LIVER) > 0.7
    assert [
        name for name in SAME_GRID if (read_mask(root, name) != clean).sum() > 0.002 * (clean > 0).sum()
    ] == []


def test_other_grids_give_the_same_anatomy(batch):
    root = batch[0]
    clean = nib.load(root / "out/clean.nii.gz")
    liver = read_mask(root, "clean") == LIVER
    for name, min_dice in (("rotated", 0.999), ("long", 0.9)):
        moved = resample_from_to(nib.load(root / f"out/{name}.nii.gz"), clean, order=0)
        assert compute_dice(moved.get_fdata() == LIVER, liver) > min_dice
    for name in ("oblique", "tilted"):
        assert compute_dice(read_mask(root, name) == LIVER, liver) > 0.85


@pytest.mark.parametrize("name", ["rotated", "oblique", "forms", "meters"])
def test_mask_preserves_scan_geometry(batch, name):
    scan, written = (nib.load(batch[0] / path) for path in (f"in/{name}.nii", f"out/{name}.nii.gz"))
    assert written.shape == scan.shape and written.get_data_dtype() == np.uint8
    assert (written.dataobj.slope, written.dataobj.inter) == (1, 0)
    for form in ("get_qform", "get_sform"):
        np.testing.assert_equal(getattr(written, form)(coded=True), getattr(scan, form)(coded=True))


def test_failed_cases_are_reported_and_write_no_output(batch):
    root, _, _, err = batch
    heading, *lines = err.splitlines()
    causes = dict(line.strip().split(": ", 1) for line in lines)
    assert heading.startswith(f"error: {len(REJECTED)} of ") and causes.keys() == REJECTED.keys()
    for name, cause in REJECTED.items():
        assert cause in causes[name].split(": ", 1)[1]
        assert not list((root / "out").rglob(f"{name}.*"))
    assert [path.name for path in (root / "out").glob(".*")] == [MANIFEST_NAME]
    failed = {row["case"]: row for row in read_csv(root / "out/cases.csv") if row["status"] == "failed"}
    assert failed.keys() == REJECTED.keys()
    assert all(cause in failed[name]["reason"] for name, cause in REJECTED.items())
    assert str(root) not in (root / "out/cases.csv").read_text(encoding="utf-8")


def test_partial_and_missing_abdomens_are_flagged(batch):
    root, _, out, _ = batch
    rows = {(row["case"], row["organ"]): row for row in read_csv(root / "out/volumes.csv")}
    full, partial = rows["clean", "liver"], rows["lower_part", "liver"]
    assert (full["status"], partial["status"]) == ("ok", "cut off")
    assert 0 < float(partial["volume_ml"]) < float(full["volume_ml"])
    assert not read_mask(root, "no_abdomen").any()
    assert "no_abdomen: No abdomen in view" in out and "No abdomen" in rows["no_abdomen", "liver"]["notes"]


def test_outputs_contain_no_formulas_or_patient_details(batch):
    root, _, out, err = batch
    assert "\n'=1+1,liver," in (root / "out/volumes.csv").read_text(encoding="utf-8")
    assert "Secret" not in out + err
    for path in (root / "out").rglob("*"):
        assert "Secret" not in path.name and not (path.is_file() and b"Secret" in path.read_bytes())
    assert str(root) not in json.dumps(json.loads((root / "out/records/dicom.json").read_bytes()))


def test_config_matches_command_masks_and_failures(batch, phantom_run):
    root, _, _, err = batch
    with pytest.raises(InputError) as failure:
        run_config(
            phantom_run,
            "inference",
            dataset_dir=str(root / "in"),
            output_dir=str(root / "config"),
            preview=False,
        )
    assert f"error: {failure.value}\n" == err
    written = [
        {
            path.name: read_uncompressed(path)
            for kind in ("gz", "csv")
            for path in (root / name).glob(f"*.{kind}")
        }
        for name in ("out", "config")
    ]
    assert len(written[0]) > len(SAME_GRID) and written[0] == written[1]
