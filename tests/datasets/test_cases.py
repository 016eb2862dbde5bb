import nibabel as nib
import numpy as np
import pytest

from monai_ext.datasets.cases import map_cases, read_case
from monai_ext.datasets.discovery import load_dataset
from monai_ext.errors import InputError
from monai_ext.organs import PAPER_ORGANS
from tests.datasets import builders


@pytest.fixture
def item(tmp_path):
    return builders.save_pair(tmp_path / "ct.nii.gz", tmp_path / "label.nii.gz")


def test_read_case_assumes_model_ids_for_bare_paths(item):
    case = read_case(item, PAPER_ORGANS)
    np.testing.assert_array_equal(case.labels, builders.make_label_array())
    np.testing.assert_array_equal(case.scan.array, builders.make_scan_array())
    assert (case.annotated, case.box) == ((True,) * 8, None)


def test_read_case_numbers_requested_organs(tmp_path):
    builders.write_decathlon(tmp_path, ids=builders.BTCV_IDS)
    organs = ("duodenum", "liver", "Kidney_Left")
    case = read_case(load_dataset(tmp_path, organs).training[0], organs)
    np.testing.assert_array_equal(case.labels, builders.make_label_array((0, 0, 3, 0, 0, 2, 0, 0)))
    assert case.annotated == (False, True, True)


def test_read_case_annotates_absent_organ(tmp_path):
    builders.write_decathlon(tmp_path)
    builders.save_array(tmp_path / "labelsTr/a.nii.gz", builders.make_label_array((1, 2, 3, 0, 5, 6, 7, 8)))
    case = read_case(load_dataset(tmp_path, PAPER_ORGANS).training[0], PAPER_ORGANS)
    assert all(case.annotated) and 4 not in case.labels


def test_read_case_rounds_floats_and_rejects_halves(item, tmp_path):
    labels = builders.make_label_array().astype(np.float32) * 0.99999
    builders.save_array(tmp_path / "label.nii.gz", labels)
    np.testing.assert_array_equal(read_case(item, PAPER_ORGANS).labels, builders.make_label_array())
    labels[0, 0, 0] = 2.5
    builders.save_array(tmp_path / "label.nii.gz", labels)
    with pytest.raises(InputError, match=r"label\.nii\.gz.*2\.5"):
        read_case(item, PAPER_ORGANS)


@pytest.mark.parametrize("invalid_id", [9, -1, 2_000_000_000])
@pytest.mark.parametrize("index", [0, -1])
def test_read_case_rejects_ids_outside_scheme(item, tmp_path, invalid_id, index):
    labels = builders.make_label_array().astype(np.int32)
    labels[index, index, index] = invalid_id
    builders.save_array(tmp_path / "label.nii.gz", labels)
    with pytest.raises(InputError, match=rf"label\.nii\.gz.*\({invalid_id}\)"):
        read_case(item, PAPER_ORGANS)


@pytest.mark.parametrize("axes", ["LPS", "SAL", "PIR"])
def test_read_case_reorients_labels(item, tmp_path, axes):
    builders.save_array(tmp_path / "label.nii.gz", builders.make_label_array(), axes)
    np.testing.assert_array_equal(read_case(item, PAPER_ORGANS).labels, builders.make_label_array())


def test_read_case_rejects_disjoint_labels(item):
    nib.save(nib.Nifti1Image(builders.make_label_array(), np.diag([2, 3, 5, 1])), item["label"])
    with pytest.raises(InputError, match=r"label\.nii\.gz.*overlap"):
        read_case(item, PAPER_ORGANS)


def test_read_case_requires_scan_shape_without_orientation(item):
    nib.save(nib.Nifti1Image(builders.make_label_array(), None), item["label"])
    np.testing.assert_array_equal(read_case(item, PAPER_ORGANS).labels, builders.make_label_array())
    nib.save(nib.Nifti1Image(builders.make_label_array()[1:], None), item["label"])
    with pytest.raises(InputError, match="states no orientation"):
        read_case(item, PAPER_ORGANS)


def test_read_case_rereads_changed_file(item, tmp_path):
    read_case(item, PAPER_ORGANS)
    builders.save_array(tmp_path / "label.nii.gz", builders.make_label_array(builders.MODEL_IDS[::-1]))
    np.testing.assert_array_equal(
        read_case(item, PAPER_ORGANS).labels, builders.make_label_array(builders.MODEL_IDS[::-1])
    )


def test_map_cases_reports_every_error(tmp_path):
    def read_max_id(item):
        return int(read_case(item, PAPER_ORGANS).labels.max())

    builders.write_decathlon(tmp_path, "abc")
    items = builders.list_items(load_dataset(tmp_path, PAPER_ORGANS))
    assert map_cases(read_max_id, items, thread_count=2) == ([8, 8, 8], [])
    (tmp_path / "imagesTr/a.nii.gz").write_bytes(b"")
    builders.save_array(tmp_path / "labelsTr/c.nii.gz", builders.make_label_array(builders.GIBSON_IDS))
    results, (empty_error, id_error) = map_cases(read_max_id, items, thread_count=2)
    assert results == [8] and "imagesTr/a.nii.gz" in empty_error
    assert "labelsTr/c.nii.gz" in id_error and "11, 14" in id_error


@pytest.mark.parametrize("organs", [["liver", "cancer"], ["cancer", "liver"]])
def test_read_case_keeps_requested_lesion_in_either_order(tmp_path, organs):
    liver_only = (0, 0, 0, 0, 0, 1, 0, 0)
    builders.write_decathlon(tmp_path, "a", liver_only, labels={"1": "liver", "2": "cancer"})
    source = builders.make_label_array(liver_only)
    source[16, 5, 7] = 2
    builders.save_array(tmp_path / "labelsTr/a.nii.gz", source)
    labels = read_case(load_dataset(tmp_path, organs).training[0], organs).labels
    np.testing.assert_array_equal(labels == organs.index("liver") + 1, source == 1)
    np.testing.assert_array_equal(labels == organs.index("cancer") + 1, source == 2)
