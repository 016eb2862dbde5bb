"""Generates `bundles/` from the catalog and the templates: `python -m monai_ext.zoo.generate`."""

from typing import Any

from monai.bundle import ConfigParser

from monai_ext import BUNDLES_DIR
from monai_ext.networks.organ_net import OrganNet
from monai_ext.organs import ORGANS, PAPER_ORGANS
from monai_ext.zoo.catalog import CATALOG, BundleSpec
from monai_ext.zoo.documents import (
    TEMPLATES_DIR,
    build_metadata,
    format_config,
    read_template,
    render_model_card,
)

ENTRY_POINTS = ("initialize", "training", "run")


def render_bundle_files(name: str) -> dict[str, str]:
    """Return the text of each file of bundle `name`, by its path in the bundle. Weights are not generated."""
    spec = CATALOG[name]
    is_2d = spec.spatial_dims == 2
    network = {
        "organs": list(ORGANS),
        "heads": list(spec.heads),
        "network_def#spatial_dims": spec.spatial_dims,
        "network_def#decoder": spec.decoder,
        "network_def#task_decoder": spec.task_decoder,
    }
    loss_weights = {f"{head}_weight": spec.boundary_weight or 1.0 for head in spec.heads}
    training = {
        **loss_weights,
        "loss#head_weights": {head: f"@{head}_weight" for head in spec.heads},
        "run_folder#name": name,
    }
    paper = _merge_templates(
        ["paper", *["paper_2d"] * is_2d],
        {"organs": list(PAPER_ORGANS), "batch_size": spec.paper_batch_size, **loss_weights},
    )
    inference = _merge_templates(["common", "trained", "inference", "label_inference"], network)
    configs = {
        "train": _merge_templates(["common", "labeled", "train", *["train_2d"] * is_2d], network | training),
        "evaluate": _merge_templates(["common", "labeled", "trained", "evaluate"], network),
        "inference": inference,
        "paper": paper,
        "fine_tune": read_template("fine_tune"),
        "phantoms": read_template("phantoms_2d" if is_2d else "phantoms"),
        "label_fine_tune": read_template("label_fine_tune"),
        "multi_gpu_train": read_template("multi_gpu"),
        "multi_gpu_evaluate": read_template("multi_gpu"),
        "metadata": build_metadata(name, spec, paper["grid"], inference["window"]),
    }
    return {
        **{f"configs/{config_name}.json": format_config(config) for config_name, config in configs.items()},
        "configs/logging.conf": (TEMPLATES_DIR / "logging.conf").read_text(encoding="utf-8"),
        "docs/README.md": render_model_card(name, spec, _count_paper_parameters(spec)),
        "LICENSE": (BUNDLES_DIR.parent / "LICENSE").read_text(encoding="utf-8"),
    }


def _merge_templates(names: list[str], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge templates as overlays, and order the ids: settings, then components, then entry points."""
    parser = ConfigParser(ConfigParser.load_config_files([TEMPLATES_DIR / f"{name}.json" for name in names]))
    parser.update(overrides)
    config = parser.get()
    keys = sorted(config, key=lambda key: (key in ENTRY_POINTS, isinstance(config[key], dict)))
    return {key: config[key] for key in keys}


def _count_paper_parameters(spec: BundleSpec) -> int:
    network = OrganNet(
        PAPER_ORGANS,
        spec.spatial_dims,
        decoder=spec.decoder,
        heads=spec.heads,
        task_decoder=spec.task_decoder,
    )
    return network.count_parameters()


def main() -> None:
    for name in CATALOG:
        for relative_path, text in render_bundle_files(name).items():
            path = BUNDLES_DIR / name / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
