"""The parts of training under MONAI Label that run without it installed."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.transforms import Compose

from monai_ext import Segmenter
from monai_ext.bundle.networks import build_pseudo_labeler
from monai_ext.cli.main import main
from monai_ext.datasets.cases import read_case
from monai_ext.errors import InputError
from monai_ext.label.data import (
    MarkAnnotatedOrgansd,
    find_deleted_ids,
    insert_partial_label_transforms,
    load_label_cases,
)
from monai_ext.networks.weights import read_training_fingerprints
from monai_ext.organs import ORGANS
from monai_ext.transforms.io import ReadCased, WindowScand
from tests.ecosystem.builders import copy_narrow_bundle, edit_json, write_random_weights
from tests.runs import run_config

pytestmark = pytest.mark.slow

SPLEEN, LIVER = 1, 6


@pytest.fixture(scope="module")
def paths(phantom_dir):
    image = min((phantom_dir / "imagesTr").iterdir())
    return {"image": str(image), "label": str(phantom_dir / "labelsTr" / image.name)}


@pytest.fixture(scope="module")
def spleen_only(paths):
    case = Compose([ReadCased(ORGANS), WindowScand((-125, 275))])(paths)
    return case | {"label": case["label"] * (case["label"] == SPLEEN)}


def train_like_label(bundle_dir, phantom_dir, **case_overrides):
    """Run the training config with the overrides that MONAI Label applies."""
    weights_path = str(bundle_dir / "models/model.pt")
    loader = {"_target_": "CheckpointLoader", "load_path": weights_path, "load_dict": {"model": "@network"}}
    handlers = json.loads((bundle_dir / "configs/train.json").read_text())["train"]["handlers"]
    case = {key: str(phantom_dir / f"{key}sTs/phantom005.nii.gz") for key in ("image", "label")}
    overrides = {
        "train#dataset#data": [case | case_overrides],
        "validate#dataset#data": [],
        "train#handlers": [loader, *handlers],
    }
    run_config(bundle_dir, "train", bundle_root=str(bundle_dir), epochs=2, **overrides)


def test_missing_organ_is_unannotated(spleen_only):
    assert MarkAnnotatedOrgansd()(spleen_only)["annotated"].tolist() == [
        organ == "spleen" for organ in ORGANS
    ]


def test_pseudo_labels_fill_only_missing_organs(spleen_only, paths, phantom_run):
    case = build_pseudo_labeler(phantom_run, ORGANS, "cpu")(MarkAnnotatedOrgansd()(spleen_only))
    spleen, predicted = spleen_only["label"] == SPLEEN, Segmenter(phantom_run)(paths["image"]).mask.array
    np.testing.assert_array_equal(case["label"] == SPLEEN, spleen)
    np.testing.assert_array_equal(case["label"] == LIVER, (predicted == LIVER) & ~spleen)
    assert case["annotated"][LIVER - 1]


def test_submitted_names_define_label_ids(paths, tmp_path):
    truth, label = nib.load(paths["label"]), tmp_path / "labels/final/a.nii.gz"
    liver = np.asarray(truth.dataobj) == LIVER
    label.parent.mkdir(parents=True)
    nib.save(nib.Nifti1Image(liver.astype(np.uint8), truth.affine), label)
    final = {"ext": ".nii.gz", "info": {"label_info": [{"name": "Liver", "idx": 1}]}}
    (tmp_path / "datastore_v2.json").write_text(json.dumps({"objects": {"a": {"labels": {"final": final}}}}))
    (item,) = load_label_cases([{"image": paths["image"], "label": str(label)}])
    np.testing.assert_array_equal(read_case(item, ORGANS).labels, liver * LIVER)


def test_new_weights_are_served_unless_they_lost_organs(phantom_run, phantom_dir, tmp_path, monkeypatch):
    bundle = tmp_path / "bundle"
    assert main(["copy", str(phantom_run), str(bundle)]) == 0
    served = bundle / "models/model.pt"
    monkeypatch.setenv("MONAI_LABEL_APP_DIR", str(tmp_path))
    train_like_label(bundle, phantom_dir)
    tuned = served.read_bytes()
    assert len(read_training_fingerprints(served)) == 4 + 1
    edit_json(bundle / "configs/label_fine_tune.json", learning_rate=0.5)
    with pytest.raises(InputError, match=r"(?s)lost organs.*liver"):
        train_like_label(bundle, phantom_dir)
    assert served.read_bytes() == tuned


def test_case_list_outside_label_preserves_bundle_weights(paths, tmp_path):
    bundle = copy_narrow_bundle("unet", tmp_path / "bundle")
    weights = write_random_weights(bundle).state_dict()
    run_config(bundle, "train", output_dir=str(tmp_path / "run"), epochs=1, **{"train#dataset#data": [paths]})
    assert (tmp_path / "run" / "models" / "model.pt").is_file()
    torch.testing.assert_close(torch.load(bundle / "models" / "model.pt"), weights, check_dtype=False)


@pytest.mark.parametrize(
    ("retained_ids", "shift", "expected"),
    [([1, 2, 3, 4], 0, []), ([1, 2, 4], 0, [3]), ([1], 0, []), ([1, 2, 4], 1, [])],
    ids=["unedited", "one organ deleted", "partial label", "independent annotation"],
)
def test_organs_count_as_deleted_only_in_a_corrected_prediction(retained_ids, shift, expected):
    prediction = np.repeat([0, 1, 2, 3, 4, 0], 10)
    labels = np.roll(prediction * np.isin(prediction, retained_ids), shift)
    assert find_deleted_ids(labels, prediction) == expected


def test_deleted_organ_is_annotated_as_absent_even_after_the_weights_change(paths, phantom_run, tmp_path):
    assert main(["copy", str(phantom_run), str(tmp_path / "bundle")]) == 0
    weights, mask = tmp_path / "bundle/models/model.pt", Segmenter(phantom_run)(paths["image"]).mask
    assert (mask.array == SPLEEN).any()
    nib.save(nib.Nifti1Image(mask.array * (mask.array != SPLEEN), mask.affine), tmp_path / "label.nii.gz")
    cases = [paths | {"label": str(tmp_path / "label.nii.gz")}]

    (item,) = load_label_cases(cases, ORGANS, weights)
    data = insert_partial_label_transforms(Compose([ReadCased(ORGANS)]), ORGANS, weights, "cpu")(item)
    assert data["annotated"][SPLEEN - 1] and not (data["label"] == SPLEEN).any()
    write_random_weights(tmp_path / "bundle")
    assert load_label_cases(cases, ORGANS, weights)[0]["deleted_ids"] == [SPLEEN]
