"""Time nnU-Net's `3d_lowres`, as nnU-Net plans it for the benchmark's scan, with untrained weights."""

import json
import shutil
from pathlib import Path

from benchmarks.processes import ProcessStats, measure_process
from monai_ext.organs import ORGANS

# Runs in nnU-Net's environment.
WRITE_UNTRAINED_MODEL = """
import json, pathlib, shutil, sys, torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
planned, model = map(pathlib.Path, sys.argv[1:3])
(model / "fold_0").mkdir(parents=True)
shutil.copy(planned / "nnUNetPlans.json", model / "plans.json")
shutil.copy(planned / "dataset.json", model)
plan = json.loads((model / "plans.json").read_text())["configurations"]["3d_lowres"]["architecture"]
layers = plan["network_class_name"], plan["arch_kwargs"], plan["_kw_requires_import"]
network = get_network_from_plans(*layers, 1, int(sys.argv[3]), deep_supervision=False)
checkpoint = {"trainer_name": "nnUNetTrainer", "init_args": {"configuration": "3d_lowres"}}
checkpoint |= {"inference_allowed_mirroring_axes": None, "network_weights": network.state_dict()}
torch.save(checkpoint, model / "fold_0" / "checkpoint_final.pth")
"""


def time_nnunet(venv: Path, scans: Path, mask: Path, work_dir: Path, device: str) -> ProcessStats:
    """Predict with one fold and no test-time mirroring, which is nnU-Net's fastest setting."""
    environment = {
        f"nnUNet_{name}": str(work_dir / f"nnunet_{name}") for name in ("raw", "preprocessed", "results")
    }
    raw = Path(environment["nnUNet_raw"]) / "Dataset001_Scan"
    shutil.copytree(scans, raw / "imagesTr")
    (raw / "labelsTr").mkdir()
    shutil.copy(mask, raw / "labelsTr" / "scan0.nii.gz")
    labels = {name: index for index, name in enumerate(["background", *ORGANS])}
    description = {"channel_names": {"0": "CT"}, "labels": labels, "numTraining": 1, "file_ending": ".nii.gz"}
    (raw / "dataset.json").write_text(json.dumps(description))

    bin_dir, model = venv.resolve() / "bin", work_dir / "nnunet_model"
    measure_process([bin_dir / "nnUNetv2_plan_and_preprocess", "-d", 1, "--no_pp", "-npfp", 1], **environment)
    planned = Path(environment["nnUNet_preprocessed"]) / raw.name
    measure_process(
        [bin_dir / "python", "-c", WRITE_UNTRAINED_MODEL, planned, model, len(labels)], **environment
    )
    paths = ["-i", scans, "-o", work_dir / "nnunet_masks", "-m", model]
    options = ["-f", 0, "--disable_tta", "-device", device, "-npp", 1, "-nps", 1]
    return measure_process([bin_dir / "nnUNetv2_predict_from_modelfolder", *paths, *options], **environment)
