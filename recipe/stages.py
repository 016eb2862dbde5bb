"""The settings of each bundle's training run."""

from typing import Any

from monai_ext.engines.muon import Muon
from monai_ext.networks.organ_net import OrganNet
from monai_ext.zoo.catalog import CATALOG
from monai_ext.zoo.shipped import GRID

# These two continue from their published weights. The other eight start from the teacher's result.
TEACHER, NETWORK_2D = "unet_tsd", "unet2d_complementary"
# Their samples per epoch of a BTCV scan, for each of another source's. The eight sample BTCV alone, once.
BTCV_REPEATS = 3
# Learning-rate factors of the layers that the teacher lacks, by the prefix of their names.
NEW_LAYER_LR_FACTORS = {"decoder.gates.": 5, "decoder.first_signal.": 5}
# The same for a boundary head without a decoder, whose weights start at zero.
NEW_HEAD_LR_FACTOR = 400
# Added to the shipped logits. On unseen patients the argmax loses the uncertain edges of these organs.
LOGIT_BIASES = {"right_adrenal_gland": 0.4, "left_adrenal_gland": 0.7, "inferior_vena_cava": 0.4}

_COMMON = {
    "fine_tune": False,
    "keep_known_organs": False,
    "add_organs": False,
    "grid": list(GRID),
    "grid_ramp": [],
    # Fixed statistics let the two passes' crops alternate at batch size 1.
    "freeze_norms_from": 0,
    "weight_decay": 0.02,
    # All ten ship the teacher's localizer, which is not trained further.
    "locator_interval": 10**6,
}
_STUDENT_OPTIMIZER = {
    "_target_": "recipe.stages.build_student_optimizer",
    "network": "@network",
    "learning_rate": "@learning_rate",
}

SETTINGS: dict[str, dict[str, Any]] = {
    name: _COMMON
    | {
        "epochs": 1,
        "learning_rate": 0.0002,
        "auxiliary_interval": 4 if spec.task_decoder else 1,
        "optimizer": _STUDENT_OPTIMIZER,
        "seed": seed,
    }
    for seed, (name, spec) in enumerate(CATALOG.items(), start=40)
}
SETTINGS[TEACHER] = _COMMON | {"epochs": 7, "learning_rate": 0.0006, "auxiliary_interval": 15, "seed": 30}
SETTINGS[NETWORK_2D] = _COMMON | {
    "grid": list(GRID[:2]),
    "batch_size": 2,
    "slices": 16,
    "epochs": 5,
    "learning_rate": 0.0007,
    "auxiliary_interval": 5,
    "seed": 31,
}


def build_student_optimizer(network: OrganNet, learning_rate: float) -> Muon:
    """Build an optimizer with higher rates for the new layers, so that a short run trains them."""
    factors = NEW_LAYER_LR_FACTORS | ({} if network.task_decoder else {"heads.": NEW_HEAD_LR_FACTOR})
    groups: dict[float, list] = {}
    for name, parameter in network.named_parameters():
        factor = next((factor for prefix, factor in factors.items() if name.startswith(prefix)), 1)
        groups.setdefault(factor, []).append(parameter)
    return Muon([{"params": group, "lr": learning_rate * k} for k, group in groups.items()], learning_rate)
