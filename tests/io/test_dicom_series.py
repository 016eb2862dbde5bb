"""Test the grouping of multiphase, multi-part, DICOMDIR and anonymized series."""

import zipfile

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.fileset import FileSet

from monai_ext.errors import InputError
from monai_ext.io.dicom import series as series_module
from monai_ext.io.discovery import discover_scans, find_scans
from monai_ext.io.scans import read_scan
from tests.io.builders import (
    AFFINE,
    LONG_SHAPE,
    convert_to_enhanced,
    make_ct_values,
    make_dataset,
    make_dicom_slices,
    make_phase,
    number_slices,
    save_dicom,
    save_nifti,
    zip_directory,
)


def read_cases(directory):
    return {entry.name: read_scan(entry.path, series=entry.series) for entry in find_scans(directory)}


def assert_scan_equals(scan, values, affine=AFFINE):
    np.testing.assert_array_equal(scan.array, values)
    np.testing.assert_allclose(scan.affine, affine, atol=1e-4)


def assign_acquisition_per_slice(slices):
    for entry in number_slices(slices):
        entry.AcquisitionNumber = entry.InstanceNumber
    return slices


def assign_acquisition_per_four_slices(slices):
    for n, entry in enumerate(number_slices(slices)):
        entry.AcquisitionNumber = n // 4
    return slices


def make_two_phase_enhanced_file():
    (dataset,) = convert_to_enhanced(
        [entry for pair in zip(make_phase(0), make_phase(1), strict=True) for entry in pair]
    )
    for n, group in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        group.FrameContentSequence = [make_dataset(TemporalPositionIndex=n % 2 + 1)]
    return [dataset]


TWO_PHASES = {
    "acquisition number": lambda: (
        number_slices(make_phase(0, AcquisitionNumber=9)) + number_slices(make_phase(1, AcquisitionNumber=10))
    ),
    "instance numbers": lambda: number_slices(make_phase(0) + make_phase(1)),
    "reversed direction": lambda: number_slices(make_phase(0) + make_phase(1)[::-1]),
    "interleaved numbers": lambda: number_slices(
        [dataset for pair in zip(make_phase(0), make_phase(1), strict=True) for dataset in pair]
    ),
    "time": lambda: make_phase(0, AcquisitionTime="120000") + make_phase(1, AcquisitionTime="120040"),
    "kernel": lambda: make_phase(0, ConvolutionKernel="B30f") + make_phase(1, ConvolutionKernel="B70f"),
    "acquisition per slice": lambda: assign_acquisition_per_slice(make_phase(0) + make_phase(1)),
    "acquisition per rotation": lambda: assign_acquisition_per_four_slices(make_phase(0) + make_phase(1)),
    "two patients": lambda: make_phase(0, PatientID="A") + make_phase(1, PatientID="B"),
    "enhanced": make_two_phase_enhanced_file,
}


@pytest.mark.parametrize("make_slices", TWO_PHASES.values(), ids=TWO_PHASES)
def test_find_scans_returns_one_case_per_phase(tmp_path, make_slices):
    save_dicom(tmp_path / "ct", make_slices())
    result = read_cases(tmp_path / "ct")
    assert list(result) == ["ct_series2a", "ct_series2b"]
    if make_slices is TWO_PHASES["two patients"]:  # the order of patients is undefined
        result = dict(
            sorted(result.items(), key=lambda entry: (entry[1].array != make_ct_values(0, LONG_SHAPE)).any())
        )
    for seed, scan in enumerate(result.values()):
        assert_scan_equals(scan, make_ct_values(seed, LONG_SHAPE))


def test_read_scan_selects_shorter_interleaved_phase_by_letter(tmp_path):
    interleaved_affine = AFFINE @ [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0.5], [0, 0, 0, 1]]
    save_dicom(
        tmp_path,
        make_phase(0, AcquisitionNumber=1) + make_phase(1, interleaved_affine, AcquisitionNumber=2)[:10],
    )
    with pytest.raises(InputError, match=r"2a \(24 slices\), 2b \(10 slices\)"):
        read_scan(tmp_path, series="2")
    assert_scan_equals(
        read_scan(tmp_path, series="2b"), make_ct_values(1, LONG_SHAPE)[:, :, :10], interleaved_affine
    )


def test_find_scans_separates_reformat_with_same_series_uid(tmp_path):
    sagittal = AFFINE[:, [1, 2, 0, 3]]
    save_dicom(tmp_path / "ct", number_slices(make_phase(0) + make_phase(1, sagittal)))
    axial, reformat = read_cases(tmp_path / "ct").values()
    assert_scan_equals(axial, make_ct_values(0, LONG_SHAPE))
    assert_scan_equals(reformat, make_ct_values(1, LONG_SHAPE), sagittal)


@pytest.mark.parametrize("overlap", [0, 1, 4])
@pytest.mark.parametrize("tags", [{}, {"AcquisitionNumber": 2}])
def test_read_scan_merges_overlapping_parts_preferring_longer(tmp_path, overlap, tags):
    save_dicom(tmp_path, number_slices(make_phase(0)[:15] + make_phase(1, **tags)[15 - overlap :]))
    assert_scan_equals(
        read_scan(tmp_path),
        np.dstack([make_ct_values(0, LONG_SHAPE)[:, :, :15], make_ct_values(1, LONG_SHAPE)[:, :, 15:]]),
    )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "assign_tags", [number_slices, assign_acquisition_per_four_slices, assign_acquisition_per_slice]
)
def test_read_scan_keeps_acquisition_under_any_numbering(tmp_path, assign_tags, seed):
    slices = assign_tags(make_phase(0))
    order = np.random.default_rng(seed).permutation(24) if seed else sorted(range(24), key=str)
    number_slices([slices[n] for n in order])
    save_dicom(tmp_path, slices)
    assert_scan_equals(read_scan(tmp_path), make_ct_values(0, LONG_SHAPE))


def test_read_scan_reports_missing_acquisition_as_gap(tmp_path):
    slices = assign_acquisition_per_four_slices(make_phase(0))
    save_dicom(tmp_path, slices[:8] + slices[12:])
    with pytest.raises(InputError, match=r"slices are missing: a gap of 12\.5 mm"):
        read_cases(tmp_path)


@pytest.mark.parametrize("selection", [[0, 2, 4, 6, *range(8, 24)], [*range(15), 17, 20, 23]])
def test_read_scan_resamples_varying_spacing_to_finest(tmp_path, selection):
    values = (make_ct_values(0, (*LONG_SHAPE[:2], 1)) + 6 * np.arange(24)).astype(np.int16)
    slices = make_dicom_slices(values)
    save_dicom(tmp_path, number_slices([slices[k] for k in selection]))
    assert_scan_equals(read_scan(tmp_path), values)


@pytest.mark.parametrize("selection", [[0, 2, 4, 6, *range(8, 24)], [0, 2, 4, 6, 8, 12, *range(14, 24)]])
@pytest.mark.parametrize("is_numbered", [True, False])
def test_read_scan_rejects_regularly_missing_slices(tmp_path, selection, is_numbered):
    slices = make_phase(0, SliceThickness=2.5)
    slices = number_slices(slices) if is_numbered else slices
    save_dicom(tmp_path, [slices[k] for k in selection])
    with pytest.raises(InputError, match="slices are missing"):
        read_scan(tmp_path)


def test_discover_scans_lists_skipped_inputs_with_reasons(tmp_path):
    study = {"StudyInstanceUID": "2.25.1"}
    bolus_slices = make_dicom_slices(**study)
    for entry in bolus_slices:
        entry.ImagePositionPatient = [0, 0, 0]
    for name, slices in {
        "ct": make_dicom_slices(**study),
        "summary": make_dicom_slices(SOPClassUID=uid.SecondaryCaptureImageStorage, **study),
        "tracker": number_slices(bolus_slices),
        "pet": make_dicom_slices(Modality="PT", **study),
        "scout": make_dicom_slices(ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **study)[:2],
    }.items():
        save_dicom(tmp_path / name, slices)
    for name in ("a.mgz", "b.tar.gz", "c.img", "d.seg.nrrd", "notes.txt"):
        (tmp_path / name).write_text("x")
    result = discover_scans(tmp_path)
    assert len(result.scans) == 1
    assert_scan_equals(read_scan(tmp_path), make_ct_values())
    expected_reasons = {
        "summary": "screen captures",
        "tracker": "too thin",
        "pet": "is PT",
        "scout": "localizer",
    }
    expected_reasons |= {
        "a.mgz": "convert",
        "b.tar.gz": "unpack",
        "c.img": "no .hdr",
        "d.seg.nrrd": "segmentation",
    }
    reasons = {path.name: reason for path, reason in result.skipped}
    assert reasons.keys() == expected_reasons.keys() and all(
        expected_reasons[name] in reasons[name] for name in expected_reasons
    )


def test_discover_scans_skips_nifti_inside_zip(tmp_path):
    save_dicom(tmp_path / "in")
    save_nifti(tmp_path / "in" / "other.nii.gz")
    ((path, reason),) = discover_scans(zip_directory(tmp_path / "in", tmp_path / "in.zip")).skipped
    assert path.name == "other.nii.gz" and "unpack" in reason


def test_read_scan_accepts_secondary_capture_volume(tmp_path):
    save_dicom(tmp_path, make_dicom_slices(SOPClassUID=uid.SecondaryCaptureImageStorage))
    assert_scan_equals(read_scan(tmp_path), make_ct_values())


def test_find_scans_resolves_dicomdir_to_its_directory(tmp_path):
    disc = FileSet()
    for entry in number_slices(make_dicom_slices(StudyDate="20200101", StudyTime="120000", StudyID="1")):
        disc.add(entry)
    disc.write(tmp_path / "disc")
    for args in (tmp_path / "disc", tmp_path / "disc" / "DICOMDIR"):
        assert_scan_equals(read_cases(args)["disc"], make_ct_values())
        assert_scan_equals(read_scan(args), make_ct_values())
        assert not discover_scans(args).skipped


def test_find_scans_merges_slices_with_separate_series_uids(tmp_path):
    for seed, number in enumerate((2, 3)):
        slices = make_dicom_slices(make_ct_values(seed), SeriesNumber=number)
        for entry in slices:
            entry.SeriesInstanceUID, entry.FrameOfReferenceUID = uid.generate_uid(), uid.generate_uid()
        save_dicom(tmp_path / "ct", slices, f"s{number}_")
    for seed, scan in enumerate(read_cases(tmp_path / "ct").values()):
        assert_scan_equals(scan, make_ct_values(seed))


def test_read_scan_decodes_ge_private_syntax_and_rejects_unknown(tmp_path):
    def save_series(syntax):
        for n, entry in enumerate(make_dicom_slices(make_ct_values().astype(">i2"))):
            entry.file_meta.TransferSyntaxUID = syntax
            pydicom.dcmwrite(
                tmp_path / str(n), entry, implicit_vr=True, little_endian=True, enforce_file_format=True
            )

    save_series("1.2.840.113619.5.2")
    assert_scan_equals(read_scan(tmp_path), make_ct_values())
    save_series("1.2.3.4")
    with pytest.raises(InputError, match=r"transfer syntax 1\.2\.3\.4"):
        read_scan(tmp_path)


@pytest.mark.parametrize("selection", [132, 400])
def test_read_scan_stops_parsing_zero_filled_header(tmp_path, monkeypatch, selection):
    prefix = save_dicom(tmp_path / "ct")[0].read_bytes()[:selection]
    with zipfile.ZipFile(tmp_path / "z.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.dcm", prefix + bytes(2**24))
    read_sizes, read = [], zipfile.ZipExtFile.read
    monkeypatch.setattr(zipfile.ZipExtFile, "read", lambda self, n: read_sizes.append(n) or read(self, n))
    with pytest.raises(InputError, match="truncated or damaged"):
        read_scan(tmp_path / "z.zip")
    assert 0 < sum(read_sizes) < 2**21


def test_read_scan_caches_series_files_until_directory_changes(tmp_path, monkeypatch):
    slices = make_dicom_slices(SeriesNumber=1)
    save_dicom(tmp_path, slices[:-1])
    for number in range(2, 6):
        save_dicom(tmp_path, make_dicom_slices(SeriesNumber=number), f"s{number}_")
    first = find_scans(tmp_path)[0]
    calls, read_header = [], series_module.read_header
    monkeypatch.setattr(series_module, "read_header", lambda *args: calls.append(1) or read_header(*args))
    assert read_scan(first.path, series=first.series).array.shape[2] == len(calls) == 8
    save_dicom(tmp_path, slices[-1:], "late")
    assert_scan_equals(read_scan(first.path, series=first.series), make_ct_values())


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageType": ["DERIVED", "SECONDARY", "MIP"]},
        {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "CT_SOM5 MIP"]},
        {"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "MIN IP"]},
        {"ImageType": ["DERIVED", "PRIMARY", "VOLUME"], "VolumeBasedCalculationTechnique": "MAX_IP"},
        {"ImageType": ["DERIVED", "SECONDARY"], "SeriesDescription": "Abd_mip15mm"},
    ],
)
@pytest.mark.parametrize("series_uid", ["2.25.2", "2.25.4"], ids=["same_series", "separate_series"])
def test_discover_scans_skips_intensity_projection(tmp_path, tags, series_uid):
    save_dicom(tmp_path / "axial", make_phase(0))
    save_dicom(tmp_path / "slab", make_phase(1, SeriesInstanceUID=series_uid, SliceThickness=15, **tags))
    result = discover_scans(tmp_path)
    ((path, reason),), (source,) = result.skipped, result.scans
    assert path.name == "slab" and "intensity projection" in reason
    assert_scan_equals(read_scan(source.path, series=source.series), make_ct_values(0, LONG_SHAPE))
    with pytest.raises(InputError, match="intensity projection"):
        read_cases(tmp_path / "slab")


@pytest.mark.parametrize(
    "tags",
    [
        {"SeriesDescription": "CTA abdomen with MIP"},
        {"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "AVERAGE"], "SeriesDescription": "Omipaque"},
    ],
)
def test_read_scan_accepts_series_that_is_not_a_projection(tmp_path, tags):
    save_dicom(tmp_path, make_dicom_slices(**tags))
    assert_scan_equals(read_scan(tmp_path), make_ct_values())
