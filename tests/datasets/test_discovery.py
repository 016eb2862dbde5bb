import json
import subprocess
import sys

import pytest

from monai_ext.datasets.discovery import load_dataset
from monai_ext.errors import InputError
from monai_ext.organs import ORGANS
from tests.datasets import builders


def touch_plain_layout(directory, names):
    builders.touch_files(
        directory, *(f"{kind}/{name}.nii.gz" for name in names for kind in ("images", "labels"))
    )
    return directory


def get_names_by_split(dataset):
    return [
        [item["name"] for item in split] for split in (dataset.training, dataset.validation, dataset.test)
    ]


@pytest.mark.parametrize(
    ("count", "sizes"), [(1, (1, 0, 0)), (2, (2, 0, 0)), (3, (2, 1, 0)), (4, (2, 1, 1)), (20, (15, 2, 3))]
)
def test_load_dataset_split_sizes(tmp_path, count, sizes):
    assert (
        builders.get_split_sizes(load_dataset(touch_plain_layout(tmp_path, range(count)), ORGANS, "ours"))
        == sizes
    )


def test_split_depends_on_seed_and_round_trips(tmp_path):
    touch_plain_layout(tmp_path, range(20))
    first = load_dataset(tmp_path, ORGANS, "ours", split_seed=1)
    first.save_split(tmp_path / "split.json")
    assert load_dataset(tmp_path, ORGANS, "ours", split_seed=1) == first
    assert get_names_by_split(load_dataset(tmp_path, ORGANS, "ours", split_seed=2)) != get_names_by_split(
        first
    )
    touch_plain_layout(tmp_path, ["later"])
    restored = load_dataset(tmp_path, ORGANS, "ours", split_seed=2, split_file=tmp_path / "split.json")
    assert get_names_by_split(restored) == get_names_by_split(first)
    assert "later.nii.gz" in restored.skipped[0]


def test_load_dataset_rejects_invalid_split_files(tmp_path):
    split = touch_plain_layout(tmp_path, "ab") / "split.json"
    split.write_text(json.dumps({"training": ["a", "missing"], "test": ["b"]}))
    assert "missing" in load_dataset(tmp_path, ORGANS, "ours", split_file=split).errors[0]
    split.write_text(json.dumps({"training": ["a"], "test": ["a"]}))
    with pytest.raises(InputError, match="a is in both"):
        load_dataset(tmp_path, ORGANS, "ours", split_file=split)


@pytest.mark.parametrize("seed", range(3))
def test_split_keeps_patient_visits_together(tmp_path, seed):
    touch_plain_layout(tmp_path, [f"sub-{n}_ses-{visit}" for n in range(10) for visit in (1, 2)])
    splits = get_names_by_split(load_dataset(tmp_path, ORGANS, "ours", seed))
    assert all(splits)
    assert sum(len({name.split("_")[0] for name in names}) for names in splits) == 10


def test_split_keeps_specified_test_cases(tmp_path):
    entries = builders.write_decathlon(tmp_path, "abcde")
    builders.write_dataset_json(tmp_path, labels={"1": "spleen"}, training=entries[1:], test=entries[:1])
    dataset = load_dataset(tmp_path, ORGANS)
    assert (builders.get_split_sizes(dataset), dataset.test[0]["name"]) == ((3, 1, 1), "a")


@pytest.mark.parametrize("held_out", ["validation", "test"])
def test_load_dataset_reports_patient_in_two_splits(tmp_path, held_out):
    entries = builders.write_decathlon(tmp_path, "ab")
    builders.write_dataset_json(tmp_path, labels={"1": "spleen"}, training=entries, **{held_out: entries[:1]})
    (error,) = load_dataset(tmp_path, ORGANS).errors
    assert "a.nii.gz" in error and "both training" in error


def test_load_dataset_reports_unpaired_files(tmp_path):
    touch_plain_layout(tmp_path, "bc")
    builders.touch_files(
        tmp_path, "images/a.nii.gz", "labels/d.nii.gz", "images/._b.nii.gz", "__MACOSX/images/e.nii.gz"
    )
    dataset = load_dataset(tmp_path, ORGANS, "ours")
    assert [item["label"] for item in dataset.training] == [
        str(tmp_path / f"labels/{n}.nii.gz") for n in "bc"
    ]
    no_label, no_image = dataset.errors
    assert "a.nii.gz: has no label" in no_label and "d.nii.gz: has no image" in no_image


@pytest.mark.parametrize("duplicate", ["images/a.nii", "labels/a.nrrd"])
def test_load_dataset_reports_duplicate_files(tmp_path, duplicate):
    builders.touch_files(touch_plain_layout(tmp_path, "ab"), duplicate)
    (error,) = load_dataset(tmp_path, ORGANS, "ours").errors
    assert duplicate in error and "same case" in error


def test_load_dataset_reports_missing_listed_file(tmp_path):
    builders.write_decathlon(tmp_path)
    (tmp_path / "labelsTr/a.nii.gz").unlink()
    (error,) = load_dataset(tmp_path, ORGANS).errors
    assert "labelsTr/a.nii.gz" in error


def test_load_dataset_rejects_labels_without_requested_organs(tmp_path):
    builders.write_decathlon(tmp_path, labels={"1": "colon"})
    (error,) = load_dataset(tmp_path, ORGANS).errors
    assert "dataset.json" in error and "annotates none" in error


@pytest.mark.parametrize(
    ("modality", "label", "channels"),
    [
        ({"0": "CT"}, "colon", None),
        ({"0": "CTA"}, "colon", None),
        ({"0": "venous"}, "liver", None),
        ({"0": "MRI"}, "liver", ["MRI"]),
        ({"0": "zscore"}, "colon", ["zscore"]),
        ({"1": "SUV", "0": "CT"}, "liver", ["CT", "SUV"]),
    ],
)
def test_load_dataset_reads_channel_names(tmp_path, modality, label, channels):
    builders.write_decathlon(tmp_path, modality=modality, labels={"1": label})
    dataset = load_dataset(tmp_path, [label])
    assert not dataset.errors and dataset.training[0].get("channels") == channels


def test_load_dataset_rejects_unrecognized_directories(tmp_path):
    with pytest.raises(InputError, match="no such directory"):
        load_dataset(tmp_path / "missing", ORGANS)
    with pytest.raises(InputError, match="known layout"):
        load_dataset(tmp_path, ORGANS)
    builders.write_decathlon(tmp_path / "one")
    builders.write_decathlon(tmp_path / "two")
    with pytest.raises(InputError, match="one dataset"):
        load_dataset(tmp_path, ORGANS)
    (tmp_path / "one/dataset.json").write_text('{"labels": {},\n}')
    with pytest.raises(InputError, match=r"dataset\.json: not valid JSON.*line"):
        load_dataset(tmp_path / "one", ORGANS)


def test_load_dataset_follows_symlinks_without_cycles(tmp_path):
    touch_plain_layout(tmp_path / "store", "a")
    (tmp_path / "view").mkdir()
    for name, target in {"images": "../store/images", "labels": "../store/labels", "loop": "."}.items():
        (tmp_path / "view" / name).symlink_to(target)
    dataset = load_dataset(tmp_path / "view", ORGANS, "ours")
    assert (builders.get_split_sizes(dataset), dataset.errors) == ((1, 0, 0), [])


@pytest.mark.slow
def test_datasets_do_not_import_heavy_libraries():
    code = (
        "import sys, monai_ext.datasets.summary, monai_ext.datasets.phantoms;"
        "print(sys.modules.keys() & {'torch', 'monai', 'matplotlib'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_split_file_repeats_training_cases(tmp_path):
    split_file = touch_plain_layout(tmp_path, "abc") / "split.json"
    split_file.write_text(json.dumps({"training": ["a", "b", "a", "a"], "test": ["c", "c"]}))
    dataset = load_dataset(tmp_path, ORGANS, "ours", split_file=split_file)
    assert [item.get("repeats") for item in builders.list_items(dataset)] == [
        3,
        None,
        None,
    ] and not dataset.errors
    dataset.save_split(split_file)
    assert load_dataset(tmp_path, ORGANS, "ours", split_file=split_file) == dataset


def test_data_list_repeats_only_training_cases(tmp_path):
    first, second = (entry | {"repeats": 2} for entry in builders.write_decathlon(tmp_path))
    builders.write_dataset_json(tmp_path, labels={"1": "spleen"}, training=[first], validation=[second])
    assert [item.get("repeats") for item in builders.list_items(load_dataset(tmp_path, ORGANS))] == [2, None]
