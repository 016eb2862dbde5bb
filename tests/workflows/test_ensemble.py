"""Ensembles, from the command line, from Python and through the configs."""

import json
import shutil
import weakref
from dataclasses import replace
from unittest import mock

import nibabel as nib
import numpy as np
import pytest

from monai_ext import Segmenter
from monai_ext.cli.main import main
from monai_ext.errors import InputError
from monai_ext.inferers import ensemble, organ_inferer
from monai_ext.inferers.passes import PassRunner
from monai_ext.io.safe_write import compute_file_digest
from monai_ext.io.tables import read_csv
from monai_ext.metrics.organ import compute_dice
from monai_ext.networks.metadata import ModelMetadata
from monai_ext.networks.weights import read_weights, write_weights
from monai_ext.organs import ORGANS
from monai_ext.transforms import io, post
from monai_ext.zoo import find_members
from tests.ecosystem.builders import edit_json
from tests.past.archives import extract_archive
from tests.report.builders import build_liver_rows, write_run
from tests.runs import TINY, run_config

pytestmark = pytest.mark.slow


@pytest.fixture
def image(phantom_dir):
    return phantom_dir / "imagesTs/phantom005.nii.gz"


def copy_with_metadata(run, directory, rename=None, **changes):
    """Copy a run and change the metadata of its weights. `rename` maps organs to new names."""
    shutil.copytree(run, directory)
    state = read_weights(directory / "models/model.pt")
    for key in ("card_bytes", "locator.card_bytes"):
        metadata = ModelMetadata.from_tensor(state[key])
        names = {
            field: [(rename or {}).get(organ, organ) for organ in getattr(metadata, field)]
            for field in ("organs", "trained_organs")
        }
        state[key] = replace(metadata, **names | changes).to_tensor()
    write_weights(state, directory / "models/model.pt")
    metadata = ModelMetadata.from_tensor(state["card_bytes"])
    edit_json(directory / "configs/inference.json", organs=metadata.organs, window=metadata.window)
    return directory


def test_ensemble_averages_member_probabilities(phantom_run, phantom_dir, image, tmp_path):
    old = extract_archive("0.2.1", tmp_path / "past", phantom_dir) / "finished"
    other = copy_with_metadata(
        phantom_run, tmp_path / "other", {"spleen": "splenule"}, window=[-140.0, 330.0]
    )
    labels = np.asarray(nib.load(phantom_dir / "labelsTs" / image.name).dataobj)
    inside = np.argwhere(labels)
    settings = {"box": [inside.min(axis=0).tolist(), inside.max(axis=0).tolist()], "clean_up": False}
    individual = [Segmenter(run, **settings)(image) for run in (old, phantom_run, other)]
    result = Segmenter([old, phantom_run, other], **settings)(image)

    assert result.organs == [*ORGANS, "splenule"]
    liver = np.mean([member.probability("liver").array for member in individual], axis=0)
    errors = [
        np.abs(member.probability("liver").array - liver)[labels > 0].mean()
        for member in (result, *individual)
    ]
    assert errors[0] < 0.01 and errors[0] < min(errors[1:]) / 2
    # Two members call it the spleen, and the one that lacks that name is not averaged for it.
    spleen, splenule = (result.probability(name).array[labels == 1].mean() for name in ("spleen", "splenule"))
    assert spleen == pytest.approx(splenule, abs=0.1) and spleen > 0.3


def test_member_localizes_organ_that_only_it_knows(phantom_run, image, tmp_path):
    other = copy_with_metadata(phantom_run, tmp_path / "other", {"spleen": "splenule"})
    spleen = Segmenter(phantom_run)(image).probability("spleen").array > 0.9
    with mock.patch.object(organ_inferer, "localize_organs", wraps=organ_inferer.localize_organs) as localize:
        result = Segmenter([phantom_run, other])(image)
    assert localize.call_count == 2
    assert result.probability("splenule").array[spleen].mean() == pytest.approx(0.5, abs=0.05)


def test_member_config_supplies_geometry_missing_from_weights(phantom_run, image, tmp_path):
    uncropped = copy_with_metadata(phantom_run, tmp_path / "uncropped", working_spacing=None, whole_scan=None)
    edit_json(uncropped / "configs/inference.json", whole_scan=True, working_spacing=9)
    for members in ([uncropped, phantom_run], [phantom_run, uncropped]):
        with mock.patch.object(
            PassRunner, "run_coarse_pass", autospec=True, side_effect=PassRunner.run_coarse_pass
        ) as coarse_pass:
            scan = Segmenter(members)(image).scan
        (runner, roi), (other, full_roi) = (coarse_pass.call_args_list[n].args for n in (0, -1))
        assert np.diff(full_roi, axis=0)[0] == pytest.approx(scan.spacing * scan.array.shape)
        assert np.diff(roi, axis=0).prod() < np.diff(full_roi, axis=0).prod()
        assert runner.voxels.numel() == scan.array.size > 4 * other.voxels.numel()


def test_identical_members_read_localize_and_restore_once(phantom_run, image, tmp_path, monkeypatch):
    individual = Segmenter(phantom_run)(image)
    segmenter = Segmenter(
        [phantom_run, *(copy_with_metadata(phantom_run, tmp_path / name) for name in "abc")]
    )
    steps = [(io, "load_scan"), (organ_inferer, "localize_organs"), (post, "restore_mask")]
    for module, name in steps:
        monkeypatch.setattr(module, name, mock.Mock(wraps=getattr(module, name)))
    outputs, add = [], ensemble.ProbabilityAccumulator.add

    def add_and_check_previous_are_freed(accumulator, metadata, probabilities, affine):
        assert not any(reference() is not None for reference in outputs)
        outputs.append(weakref.ref(probabilities))
        add(accumulator, metadata, probabilities, affine)

    monkeypatch.setattr(ensemble.ProbabilityAccumulator, "add", add_and_check_previous_are_freed)
    result = segmenter(image)
    assert len(outputs) == 4 and [getattr(*step).call_count for step in steps] == [1, 1, 1]
    assert (result.mask.array != individual.mask.array).sum() < 0.005 * (individual.mask.array > 0).sum()
    assert [row["status"] for row in result.table] == [row["status"] for row in individual.table]


def test_results_are_recomputed_when_members_change(phantom_run, image, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    a, b = (
        copy_with_metadata(phantom_run, tmp_path / name, working_spacing=s)
        for name, s in (("a, 1", 1), ("b#2", 9))
    )
    assert main(["pack", str(phantom_run)]) == 0
    next(tmp_path.glob("dist/*.zip")).rename("c.zip")

    def is_cached(bundle):
        capfd.readouterr()
        assert main(["segment", str(image), "out", "--bundle", bundle, "--no-preview"]) == 0
        return "already done" in "".join(capfd.readouterr())

    assert not is_cached("a, 1,b#2") and is_cached("a, 1, b#2,a, 1")
    members = json.loads((tmp_path / "out/records/phantom005.json").read_text())["model"]["members"]
    assert [member["weights_sha256"] for member in members] == [
        compute_file_digest(r / "models/model.pt") for r in (a, b)
    ]
    expected = np.asarray(nib.load("out/phantom005.nii.gz").dataobj)
    run_config("unet", "inference", dataset_dir=str(image), output_dir="stock.nii.gz", ensemble="a, 1,b#2")
    np.testing.assert_array_equal(nib.load("stock.nii.gz").dataobj, expected)
    assert not is_cached("a, 1,c.zip") and not is_cached("a, 1")


def test_unknown_member_is_named_in_error(phantom_run):
    with pytest.raises(InputError, match=r"^unet_tds: neither.*unet_tsd"):
        Segmenter(f"{phantom_run},unet_tds")
    for empty in ([], ","):
        with pytest.raises(InputError, match="No bundle"):
            Segmenter(empty)


@pytest.mark.parametrize("repeats", ["fold", "seed"])
def test_study_expands_to_runs_of_best_variant(tmp_path, repeats):
    def write_variant_run(variant, number, val, test, **kwargs):
        directory = write_run(
            tmp_path, variant, build_liver_rows([test]), val=val, **{repeats: number}, **kwargs
        )
        (directory / "configs").mkdir()
        (directory / "configs/inference.json").touch()
        return directory

    (tmp_path / "study.json").touch()
    best = [
        write_variant_run("unet_tsd", n, val, 0.1, settings={"rate": 1}) for n, val in enumerate((0.9, 0.6))
    ]
    for n in range(2):
        write_variant_run("unet", n, 0.7, 0.9)
        write_variant_run("unet_tsd", n, 0.5, 0.9, settings={"rate": 2})
    assert find_members(str(tmp_path)) == best
    write_run(tmp_path, "unet_tsol", finished=False)
    with pytest.raises(InputError, match="1 of its 7 runs, such as run06, are unfinished"):
        find_members(tmp_path)


def test_evaluation_excludes_training_cases_of_all_members(phantom_dir, tmp_path):
    def write_split(name, **splits):
        (tmp_path / f"{name}.json").write_text(json.dumps(splits))
        return {"dataset_dir": str(phantom_dir), "split_file": str(tmp_path / f"{name}.json")}

    runs = {"liver": "phantom000", "spleen": "phantom001"}
    for organ, case in runs.items():
        narrow = TINY | {"network_def#locator_features": [2, 2], "organs": [organ]}
        run_config(
            "unet", "train", output_dir=str(tmp_path / organ), **write_split(organ, training=[case]), **narrow
        )
    ensemble = {"ensemble": [str(tmp_path / organ) for organ in runs]}
    three = write_split("three", test=[*runs.values(), "phantom002"])

    run_config("unet", "evaluate", output_dir=str(tmp_path / "out"), **ensemble, **three)
    rows = read_csv(tmp_path / "out/scores.csv")
    assert [(row["case"], row["organ"]) for row in rows] == [("phantom002", organ) for organ in runs]
    assert all(float(row["reference_ml"]) > 0 for row in rows)
    assert len(json.loads((tmp_path / "out/cases.json").read_text())["members"]) == 2
    with pytest.raises(InputError, match="was trained on every test case"):
        training_cases = write_split("seen", test=list(runs.values()))
        run_config("unet", "evaluate", output_dir=str(tmp_path / "out"), **ensemble, **training_cases)
    with pytest.raises(InputError, match="for that bundle's own scores"):
        run_config(tmp_path / "liver", "evaluate", split="all", **ensemble, **three)


def test_2d_and_3d_ensemble_flags_disagreement(real_data, tmp_path):
    directory = real_data / "other/abdomen_3mm"
    labels = np.asarray(nib.load(directory / "labels.nii.gz").dataobj)
    (bundle_2d,) = find_members("unet2d_complementary")
    swapped = copy_with_metadata(bundle_2d, tmp_path / "confused", {"spleen": "stomach", "stomach": "spleen"})
    result = Segmenter(["unet_tsd", swapped], close_up=False)(directory / "ct.nii.gz")
    assert compute_dice(result.organ_mask("liver").array > 0, labels == 5) > 0.93
    assert compute_dice(result.organ_mask("left_kidney").array > 0, labels == 3) > 0.85
    disputed = {row["organ"] for row in result.table if "members disagree" in row["reason"]}
    assert result.status == "review" and "stomach" in disputed and not {"liver", "left_kidney"} & disputed
