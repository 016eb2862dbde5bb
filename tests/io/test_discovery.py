import cProfile
import os

import numpy as np
import pytest
import SimpleITK as sitk

from monai_ext.errors import InputError
from monai_ext.io.discovery import ScanSource, discover_scans, find_scans
from monai_ext.io.files import get_case_name, is_image_file
from monai_ext.io.scans import read_scan
from tests.io.builders import (
    make_ct_values,
    make_dicom_slices,
    make_organ_labels,
    save_dicom,
    save_nifti,
    zip_directory,
)


def find_case_names(path, **options):
    return [source.name for source in find_scans(path, **options)]


def test_get_case_name_and_is_image_file_parse_suffixes():
    paths = ["a/Case.1.NII.GZ", "b.nrrd", "c.Zip", "1.2.840"]
    assert [get_case_name(path) for path in paths] == ["Case.1", "b", "c", "1.2.840"]
    assert [is_image_file(path) for path in ["a.MHA", "._a.nii", "x/.a.nii", "a.txt"]] == [1, 0, 0, 0]


def test_find_scans_names_single_scan_after_input(tmp_path, monkeypatch):
    assert find_scans(save_nifti(tmp_path / "a.nii.gz")) == [ScanSource("a", tmp_path / "a.nii.gz", None)]
    save_dicom(tmp_path / "study" / "DICOM" / "0001")
    assert find_case_names(tmp_path / "study") == ["study"]
    assert find_case_names(zip_directory(tmp_path / "study", tmp_path / "b.zip")) == ["b"]
    monkeypatch.chdir(tmp_path / "study")
    assert find_case_names(".") == ["study"]


def test_find_scans_returns_readable_sources_for_mixed_directory(tmp_path):
    root = tmp_path / "in"
    save_nifti(root / "p1" / "ct.nii.gz", make_ct_values(0))
    save_nifti(root / "p2" / "ct.nii.gz", make_ct_values(1))
    save_dicom(
        root / "p3" / "1.2.3" / "4.5.6", make_dicom_slices(make_ct_values(2), StudyInstanceUID="1.2.3")
    )
    save_dicom(root / "p3" / "1.2.3" / "pet", make_dicom_slices(Modality="PT", StudyInstanceUID="1.2.3"))
    save_dicom(root / "p4", make_dicom_slices(make_ct_values(3)))
    save_dicom(root / "p4", make_dicom_slices(make_ct_values(4), SeriesNumber=5), "late")
    save_dicom(tmp_path / "loose" / "Secret", make_dicom_slices(make_ct_values(5)))
    zip_directory(tmp_path / "loose", root / "p5.zip")
    for file_name in ("._ct.nii.gz", "notes.txt"):
        (root / file_name).write_text("x")
    assert find_case_names(root) == ["p1_ct", "p2_ct", "p3", "p4_series2", "p4_series5", "p5"]
    for seed, source in enumerate(find_scans(root)):
        np.testing.assert_array_equal(
            read_scan(source.path, series=source.series).array, make_ct_values(seed)
        )


def test_find_scans_disambiguates_names_independently_of_root(tmp_path):
    for name in ("a.nii", "a.nii.gz", "A.NII", "b/c.nii", "b_c.nii", f"{'é' * 100}/{'x' * 200}.nii"):
        save_nifti(tmp_path / "in" / name)
    for prefix in "xy":
        save_dicom(tmp_path / "in" / "d", prefix=prefix)
    case_names = find_case_names(tmp_path / "in")
    assert (
        len({name.lower() for name in case_names}) == 8
        and max(len(name.encode()) for name in case_names) < 200
    )
    assert find_case_names((tmp_path / "in").rename(tmp_path / "moved")) == case_names


def test_find_scans_returns_unreadable_inputs_as_cases(tmp_path):
    save_dicom(tmp_path / "good")
    save_dicom(tmp_path / "mr", make_dicom_slices(Modality="MR"))
    for file in save_dicom(tmp_path / "cut"):
        file.write_bytes(file.read_bytes()[:400])
    (tmp_path / "empty.nii.gz").touch()
    (tmp_path / "link.nii").symlink_to(tmp_path / "gone")
    (tmp_path / "bad.zip").write_text("x")
    expected_errors = {
        "bad": "zip is damaged",
        "cut": "truncated",
        "empty": "is empty",
        "link": "no such",
        "mr": "is MR",
    }
    sources = {source.name: source for source in find_scans(tmp_path)}
    assert sources.keys() == {"good", *expected_errors}
    for name, expected_error in expected_errors.items():
        with pytest.raises(InputError, match=expected_error):
            read_scan(sources[name].path, series=sources[name].series)


def test_find_scans_ignores_exclude_dir(tmp_path):
    save_nifti(tmp_path / "a.nii")
    save_nifti(tmp_path / "out" / "a.nii")
    assert find_case_names(tmp_path, exclude_dir=tmp_path / "out") == ["a"]


def test_find_scans_rejects_empty_and_missing_path(tmp_path):
    for path, expected_error in [(tmp_path, "contains no scan"), (tmp_path / "typo", "no such file")]:
        with pytest.raises(InputError, match=expected_error):
            find_scans(path)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(
    "name", ["s1/segmentations/liver.nii.gz", "labelsTr/s1.nii.gz", "s1/ct_mask.nrrd", "s1/GT.nii"]
)
def test_discover_scans_skips_label_map(tmp_path, name, dtype):
    save_nifti(tmp_path / "s1/ct.nii.gz")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    sitk.WriteImage(sitk.GetImageFromArray(make_organ_labels().astype(dtype).T), tmp_path / name)
    result = discover_scans(tmp_path)
    assert [source.name for source in result.scans] == ["s1_ct"]
    assert result.skipped == [(tmp_path / name, "a label map, not a scan")]


def test_discover_scans_keeps_ct_and_damaged_file_with_label_like_path(tmp_path):
    save_nifti(tmp_path / "segmented/ct.nii.gz")
    (tmp_path / "segmented/damaged.nii.gz").write_text("x")
    assert find_case_names(tmp_path) == ["segmented_ct", "segmented_damaged"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "template",
    [
        "{root}/é/ct.nii.gz\n{root}/p 2\n",
        '"{root}/é/ct.nii.gz"\r\n"{root}/p 2"',
        "in\\é\\ct.nii.gz\r\n.\\in\\p 2\\\r\n",
        "Cohort 1\t\r\rpath\t\r in/é/ct.nii.gz \t\r\t\rin/p 2\t\r",
        "# cohort\nin/é/ct.nii.gz\nin/p 2\nin/é\nin/p 2/../p 2\n",
    ],
    ids=["absolute", "quoted", "backslashes", "spreadsheet", "duplicates"],
)
def test_find_scans_reads_path_list(tmp_path, template, encoding):
    root = tmp_path / "in"
    save_nifti(root / "é/ct.nii.gz")
    save_nifti(root / "unlisted.nii.gz")
    save_dicom(root / "p 2")
    (tmp_path / "scans.TXT").write_bytes(template.format(root=root).encode(encoding))
    result = discover_scans(tmp_path / "scans.TXT")
    assert result.root == root
    assert [(source.name, source.path) for source in result.scans] == [
        ("p 2", root / "p 2"),
        ("é_ct", root / "é/ct.nii.gz"),
    ]


def test_find_scans_returns_missing_and_empty_list_entries_as_cases(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "scans.txt").write_text("a.nii.gz\nempty\ntypo\n")
    sources = find_scans(tmp_path / "scans.txt")
    assert [source.name for source in sources] == ["a", "empty", "typo"]
    for source, expected_error in zip(sources, ["no such file", "no DICOM", "no such file"], strict=True):
        with pytest.raises(InputError, match=expected_error):
            read_scan(source.path)


def test_find_scans_selects_series_of_listed_slices(tmp_path):
    files = save_dicom(tmp_path / "ct")
    save_dicom(tmp_path / "ct", make_dicom_slices(make_ct_values(1), SeriesNumber=5), "unlisted")
    (tmp_path / "scans.txt").write_text("\n".join(map(str, files[:4])))
    (source,) = find_scans(tmp_path / "scans.txt")
    np.testing.assert_array_equal(read_scan(source.path, series=source.series).array, make_ct_values())
    with pytest.raises(InputError, match="no listed path has a DICOM series 5"):
        find_scans(tmp_path / "scans.txt", series="5")


def test_find_scans_preserves_latin1_path_in_list(tmp_path):
    path = save_nifti(tmp_path / os.fsdecode(b"M\xfcller.nii"))
    (tmp_path / "scans.txt").write_bytes(os.fsencode(path))
    assert [source.path for source in find_scans(tmp_path / "scans.txt")] == [path]


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (b"\r\n", "contains no scan"),
        (b"a.nii\r\nb.nii\t42\r\n", "line 2 has several columns"),
        (b"a.nii\r\nM\xfcller.nii\r\n", "line 2 is not UTF-8"),
        ("a.nii".encode("utf-16")[:-1], "not a text file"),
    ],
)
def test_find_scans_rejects_invalid_path_list(tmp_path, content, expected_error):
    (tmp_path / "scans.txt").write_bytes(content)
    with pytest.raises(InputError, match=expected_error):
        find_scans(tmp_path / "scans.txt")


@pytest.mark.parametrize("input_name", ["in", "scans.txt"])
def test_find_scans_call_count_is_linear_in_file_count(tmp_path, input_name):
    def count_calls(file_count):
        paths = [tmp_path / f"in/{index // 2}.{'nii' if index % 2 else 'mha'}" for index in range(file_count)]
        for path in paths:
            path.touch()
        (tmp_path / "scans.txt").write_text("\n".join(map(str, paths)))
        with cProfile.Profile() as profile:
            assert len(find_scans(tmp_path / input_name)) == file_count
        return sum(entry.callcount for entry in profile.getstats())

    (tmp_path / "in").mkdir()
    assert 4.2 * count_calls(100) > count_calls(400)
