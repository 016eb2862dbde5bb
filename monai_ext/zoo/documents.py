"""The text files of a bundle: its metadata, model card and formatted configs."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Any

from monai_ext import __version__
from monai_ext.organs import ORGANS
from monai_ext.zoo import shipped
from monai_ext.zoo.catalog import BundleSpec

TEMPLATES_DIR = Path(__file__).parent / "templates"
SCHEMA = (
    "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"
)
PAPERS = {
    3: "Irshad S, Gomes DPS, Kim ST. Improved Abdominal Multi-Organ Segmentation via 3D Boundary-Constrained "
    "Deep Neural Networks.",
    2: "Navarro F, Shit S, Ezhov I, et al. Shape-Aware Complementary-Task Learning for "
    "Multi-Organ Segmentation.",
}


def format_config(config: dict[str, Any]) -> str:
    """Format `config` as indented JSON, with each list of numbers or names on one line."""
    text = json.dumps(config, indent=4)
    return (
        re.sub(r"\[\n[^{}$:]*?\](?=,?\n *[\"}])", lambda match: json.dumps(json.loads(match[0])), text) + "\n"
    )


def read_template(name: str) -> dict[str, Any]:
    """Read the config template `<name>.json`."""
    return json.loads((TEMPLATES_DIR / f"{name}.json").read_bytes())


def build_data_format(organs: Sequence[str], grid: Sequence[int], window: Sequence[float]) -> dict[str, Any]:
    """Build the `network_data_format` section of `metadata.json`."""
    common = {"spatial_shape": list(grid), "dtype": "float32", "is_patch_data": False}
    image = {
        "type": "image",
        "format": "hounsfield",
        "modality": "CT",
        "num_channels": 1,
        **common,
        "value_range": [0, 1],
        "channel_def": {"0": f"the abdominal ROI, RAS, with {window[0]} to {window[1]} HU mapped to 0 to 1"},
    }
    pred = {
        "type": "image",
        "format": "segmentation",
        "num_channels": len(organs) + 1,
        **common,
        "value_range": [],
        "channel_def": {str(index): name for index, name in enumerate(["background", *organs])},
    }
    return {"inputs": {"image": image}, "outputs": {"pred": pred}}


def build_metadata(name: str, spec: BundleSpec, grid: int, window: Sequence[float]) -> dict[str, Any]:
    """Build a bundle's `metadata.json`. `grid` applies only if the bundle ships no weights."""
    dice = shipped.read_shipped_scores().get(name)
    shape = (shipped.GRID if dice else [grid] * 3)[: spec.spatial_dims]
    return {
        "schema": SCHEMA,
        "version": __version__,
        "changelog": {
            "0.7.0": "Activation ranges in the weights, for int8 inference on x86 CPUs",
            "0.6.0": "Stock MONAI engines and handlers, and standard names in the configs",
            "0.5.0": "A smaller grid for training on a CPU",
            "0.4.0": "Ensembles, and short public names in the configs",
            "0.3.0": "Fourteen organs, a close-up of the thin ones, and weights in every bundle",
            "0.2.1": "Faster, in less memory",
            "0.2.0": "Wider augmentation; new weights for unet_tsd",
            "0.1.0": "First release",
        },
        "monai_version": "1.6.2",
        "pytorch_version": "2.15.0",
        "numpy_version": "2.6.0",
        "required_packages_version": {
            "monai-ext": __version__,
            "pytorch-ignite": "0.5.5",
            "nibabel": "5.5.0",
        },
        "supported_apps": {"monai-label": "0.8.5", "monai-deploy-app-sdk": "4.0.0"},
        "name": name,
        "task": "Abdominal multi-organ segmentation in CT",
        "description": f"{spec.title}: finds the abdomen in a CT scan and segments its organs",
        "authors": "The monai-ext maintainers",
        "copyright": "Copyright (c) The monai-ext maintainers",
        "data_source": "none: this bundle needs training",
        "data_type": "nibabel",
        "image_classes": "one channel of CT in Hounsfield units",
        "label_classes": "one id per organ, 0 for the background",
        "pred_classes": "one channel of logits per organ, after one for the background",
        "intended_use": "Research use. Not a medical device.",
        "references": [PAPERS[spec.spatial_dims]],
        "network_data_format": build_data_format(ORGANS, shape, window),
        **(shipped.build_metadata_fields(dice) if dice else {}),
    }


def _render_template(template: str, **fields: Any) -> str:
    return Template((TEMPLATES_DIR / template).read_text(encoding="utf-8")).substitute(fields)


def _format_label_ids(organs: Sequence[str]) -> str:
    return ", ".join(f"{index} {organ}" for index, organ in enumerate(organs, start=1))


def _render_weights_section(name: str, spec: BundleSpec) -> str:
    if not (dice := shipped.read_shipped_scores().get(name)):
        return _render_template("weights_none.md")
    origin = "teacher" if name == "unet_tsd" else f"student_{spec.spatial_dims}d"
    return _render_template(
        "weights.md",
        name=name,
        scores=shipped.format_score_rows(dice),
        origin=_render_template(f"origin_{origin}.md"),
    )


def render_model_card(name: str, spec: BundleSpec, parameter_count: int) -> str:
    """Render the README of a catalog bundle."""
    return _render_template(
        "card.md",
        name=name,
        title=spec.title,
        organs=_format_label_ids(ORGANS),
        weights=_render_weights_section(name, spec),
        network=_render_template(
            f"network_{spec.spatial_dims}d.md", parameters=f"{parameter_count:,}", dice=spec.paper_dice
        ),
        weight=f" The boundary loss has weight {spec.boundary_weight}." if spec.boundary_weight else "",
        paper=PAPERS[spec.spatial_dims],
    )


def render_run_card(metadata: dict[str, Any], config: dict[str, Any], case_count: int) -> str:
    """Render the README of a run, from its metadata, training config and number of training cases."""
    return _render_template(
        "run_card.md",
        **{key: metadata[key] for key in ("name", "description", "data_source")},
        **{key: config[key] for key in ("epochs", "grid", "window")},
        organs=_format_label_ids(config["organs"]),
        trained=", ".join(metadata["trained_organs"]),
        cases=case_count,
        paper=metadata["references"][0],
    )
