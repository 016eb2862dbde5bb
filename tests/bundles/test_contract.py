"""The contract that every bundle fulfills."""

import json

import nibabel as nib
import numpy as np
import pytest
from monai.bundle import ConfigParser, ConfigWorkflow, verify_net_in_out

from monai_ext import BUNDLES_DIR
from monai_ext.errors import InputError
from monai_ext.metrics.files import read_scores
from monai_ext.organs import ORGANS
from monai_ext.zoo.catalog import CATALOG
from monai_ext.zoo.generate import render_bundle_files
from tests.ecosystem.builders import copy_narrow_bundle
from tests.runs import TINY, get_config_files, run_config

every_bundle = pytest.mark.parametrize("name", CATALOG)


@every_bundle
@pytest.mark.slow
def test_bundle_trains_evaluates_and_segments(name, phantom_dir, tmp_path):
    run = tmp_path / "run"
    narrow = TINY | {"features": [4, 4, 8]}  # three levels, so that there are gates and nested nodes
    run_config(name, "train", dataset_dir=str(phantom_dir), output_dir=str(run), **narrow)
    history = (run / "history.csv").read_text().splitlines()[0].split(",")
    assert {f"loss_{head}" for head in ("organs", "locator", *CATALOG[name].heads)} <= set(history)

    run_config(run, "evaluate", given_boxes=True)
    assert [row["organ"] for row in read_scores(run / "eval" / "scores.csv")] == list(ORGANS)

    (scan,) = (phantom_dir / "imagesTs").iterdir()
    box = [[10, 10, 10], [60, 50, 50]]  # The localizer is still untrained.
    run_config(run, "inference", dataset_dir=str(scan.parent), output_dir=str(tmp_path / "masks"), box=box)
    mask = nib.load(tmp_path / "masks" / scan.name)
    assert (mask.shape, mask.get_data_dtype()) == (nib.load(scan).shape, np.uint8)
    assert np.array_equal(mask.affine, nib.load(scan).affine)


@every_bundle
@pytest.mark.slow
def test_bundle_passes_monai_checks(name, phantom_dir):
    for config, kind in (("train", "train"), ("inference", "infer")):
        workflow = ConfigWorkflow(
            get_config_files(name, config), workflow_type=kind, dataset_dir=str(phantom_dir)
        )
        workflow.initialize()
        assert workflow.check_properties() == []
        assert workflow.bundle_root == str(BUNDLES_DIR / name)
    inference, metadata = get_config_files(name, "inference", "metadata")
    small = {"_meta_#network_data_format#inputs#image#spatial_shape": [32] * CATALOG[name].spatial_dims}
    verify_net_in_out("network_def", metadata, inference, **small)


@every_bundle
def test_bundle_files_match_the_generator(name):
    for path, text in render_bundle_files(name).items():
        assert (BUNDLES_DIR / name / path).read_text() == text, "run python -m monai_ext.zoo.generate"


@pytest.mark.parametrize(
    ("name", "parameters", "weight", "batch"),
    [
        ("unet", 5_887_113, None, 4),
        ("unet_tsol", 5_887_130, 1.5, 2),
        ("unet_tsd", 8_238_650, 1.5, 2),
        ("unetpp", 6_869_673, None, 1),
        ("unetpp_tsol", 6_869_690, 0.5, 1),
        ("unetpp_tsd", 9_221_210, 1.5, 1),
        ("attunet", 6_472_431, None, 4),
        ("attunet_tsol", 6_472_448, 2, 2),
        ("attunet_tsd", 8_823_968, 1, 2),
    ],
)
def test_paper_config_matches_published_values(name, parameters, weight, batch):
    parser = ConfigParser(ConfigParser.load_config_files(get_config_files(name, "train", "paper")))
    assert parser.get_parsed_content("network_def").count_parameters() == parameters
    assert parser.get_parsed_content("loss").head_weights.get("boundary") == weight
    assert (parser["batch_size"], parser["grid"]) == (batch, 144)


@pytest.mark.parametrize("name", ["unet_tsol", "unet2d_complementary"])
@pytest.mark.slow
def test_paper_overlay_trains_and_evaluates(name, phantom_dir, tmp_path):
    settings = TINY | {
        "epochs": 3,
        "repeats": 1,
        "dataset_dir": str(phantom_dir),
        "output_dir": str(tmp_path),
    }
    trainer = run_config(name, "train", "paper", **settings).trainer
    assert type(trainer.optimizer).__name__ == "Adam"
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.001 * 0.9**2)
    assert trainer.network.metadata.working_spacing == 0
    best = max(row["val_mean_dice"] for row in trainer.state.history)
    assert json.loads((tmp_path / "summary.json").read_text())["best_val_dice"] == best
    run_config(tmp_path, "train", "evaluate", "paper", grid=32)
    protocols = {row["protocol"] for row in read_scores(tmp_path / "eval" / "scores.csv")}
    assert protocols == {"paper" if name == "unet_tsol" else "native"}


@pytest.mark.parametrize("config", ["inference", "evaluate"])
@pytest.mark.slow
def test_bundle_without_weights_says_how_to_train(config, phantom_dir, tmp_path):
    bundle = copy_narrow_bundle("attunet", tmp_path / "attunet")
    with pytest.raises(InputError, match=r"needs training first:\n.*attunet/configs/train.json"):
        run_config(bundle, config, dataset_dir=str(phantom_dir), output_dir=str(tmp_path / "out"))
    assert list(tmp_path.iterdir()) == [bundle]
