"""Adapting a config's own network, loss and transforms to the pipeline."""

from pathlib import Path
from pydoc import locate
from typing import Any

from monai.bundle import ConfigParser

from monai_ext import BUNDLES_DIR
from monai_ext.bundle.context import BundleContext, read_base_config
from monai_ext.errors import InputError
from monai_ext.io.json_file import read_json_object
from monai_ext.losses import AUXILIARY_TERMS, MultiTaskLoss
from monai_ext.networks.backbone import BackboneNet
from monai_ext.networks.definition import expose_scripts
from monai_ext.networks.metadata import SegmentationNetwork

BACKBONE_NET = "monai_ext.networks.BackboneNet"
# Keys of any `network_def` that configure `BackboneNet`, and are not passed to the backbone.
ADAPTER_KEYS = ("task_decoder", "output_layer", "skip_layers", "input_size", "locator_features")
ORGAN_NET_KEYS = ("features", "decoder")
PREPROCESSING_IDS = ("preprocessing", "train#preprocessing", "validate#preprocessing")


def adapt_components(context: BundleContext, config_name: str) -> None:
    """Wrap a stock `network_def` in `BackboneNet`, and a stock `loss` in `MultiTaskLoss`.

    A run saves the wrapped definitions, so programs that read only its `network_def` get the whole network.

    Args:
        context: the config's `@context`.
        config_name: "train", "evaluate" or "inference".
    """
    if (workflow := context.workflow) is None:
        return
    parser = workflow.parser
    expose_scripts(Path(context.bundle_root))
    for config_id in PREPROCESSING_IDS:
        _check_transform_order(parser.get(f"{config_id}#transforms"))
    # The running bundle may be an edited copy, which no longer has the default definitions.
    shipped_config = read_json_object(BUNDLES_DIR / "unet" / "configs" / f"{config_name}.json")
    previous_config = repr(parser.get())
    definition, has_input_transforms = parser["network_def"], bool(parser.get("input_transforms"))
    if not _is_subclass(parser, definition, BackboneNet if has_input_transforms else SegmentationNetwork):
        base_definition = read_base_config(workflow, config_name)["network_def"]
        parser["network_def"] = _wrap_network(definition, base_definition, shipped_config["network_def"])
    if has_input_transforms:
        parser["network_def"]["input_transforms"] = "@input_transforms"
    if "loss" in shipped_config and not _is_subclass(parser, parser["loss"], MultiTaskLoss):
        weights = {head: f"@{head}_weight" for head in AUXILIARY_TERMS if f"{head}_weight" in parser}
        parser["loss"] = shipped_config["loss"] | {"head_weights": weights, "organ_loss": parser["loss"]}
    if repr(parser.get()) != previous_config:  # A needless reset would break an empty run id.
        parser.parse(reset=True)


def _is_subclass(parser: ConfigParser, definition: Any, base: type) -> bool:
    """Tell whether the component `definition` builds a `base`. Raise if its `_target_` does not exist."""
    name = definition.get("_target_") if isinstance(definition, dict) else None
    if not isinstance(name, str) or name.startswith(("$", "@", "%")):
        return False
    if (target := locate(name)) is None and not parser.locator.get_component_module_name(name):
        raise InputError(
            f"Cannot import '{name}'. Name a MONAI class, or give the full path of one in an installed "
            "package, the working directory or the bundle's scripts/."
        )
    return isinstance(target, type) and issubclass(target, base)


def _wrap_network(definition: Any, base_definition: Any, shipped_definition: dict) -> dict[str, Any]:
    adapter = {key: value for key, value in shipped_definition.items() if key not in ORGAN_NET_KEYS}
    if isinstance(base_definition, dict):
        inherited_keys = ("spatial_dims", "task_decoder", "locator_features")
        adapter |= {key: base_definition[key] for key in inherited_keys if key in base_definition}
    if isinstance(definition, dict):
        if "img_size" in definition:  # MONAI's name for the fixed input size of a vision transformer.
            adapter["input_size"] = definition["img_size"]
        adapter |= {key: definition[key] for key in ADAPTER_KEYS if key in definition}
        definition = {key: value for key, value in definition.items() if key not in ADAPTER_KEYS}
        if definition.get("_target_") == shipped_definition["_target_"]:
            definition |= {"heads": [], "trained_weights_only": False}
    return adapter | {"_target_": BACKBONE_NET, "backbone": definition}


def _check_transform_order(transforms: Any) -> None:
    """Reject a stock transform of "image" before `WindowScand`, where that key is still a path."""
    components = (
        [item for item in transforms if isinstance(item, dict)] if isinstance(transforms, list) else []
    )
    names = [str(component.get("_target_")) for component in components]
    window_index = next((index for index, name in enumerate(names) if name.endswith("WindowScand")), 0)
    reader_indices = [index for index, name in enumerate(names) if name.endswith(("ReadScand", "ReadCased"))]
    for index in range(min(reader_indices, default=window_index), window_index):
        is_stock = "." not in names[index] or names[index].startswith("monai.")
        if is_stock and "image" in str(components[index].get("keys")):
            raise InputError(
                f'{names[index]} cannot follow the reader, where "image" is not yet a tensor. Put it in the '
                "training config's input_transforms, or, as an augmentation, in before_crop or after_crop."
            )
