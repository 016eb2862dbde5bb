"""Export to ONNX and `torch.export`, with the constants that lead from a scan to its mask."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from monai_ext import __version__
from monai_ext.errors import InputError
from monai_ext.inferers import localization, passes
from monai_ext.networks.metadata import ModelMetadata, SegmentationNetwork
from monai_ext.networks.weights import require_weights
from monai_ext.organs import TAPERING_ORGANS, get_label_ids
from monai_ext.transforms import post
from monai_ext.transforms.roi import get_roi_organ_ids
from monai_ext.zoo.documents import format_config

# Of pipeline.json. Increase it when a program written for the previous one would compute a wrong mask.
FORMAT_VERSION = 1
INPUT_NAME, OUTPUT_NAME = "image", "probabilities"
# Fixed, so that a newer torch does not require a newer runtime.
ONNX_OPSET = 18
# The config's transforms that the constants describe.
STANDARD_TRANSFORMS = ("ReadScand", "WindowScand", "RestoreMaskd", "QualityControld")

# Each axis is a fixed size, or the name of a dynamic one.
Shape = Sequence[int | str]


class _ProbabilityModel(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        return {OUTPUT_NAME: self.network(image).softmax(dim=1)}


def export_pipeline(parser: Any, output_dir: Path) -> None:
    """Write the network and the localizer as `.onnx` and `.pt2` files, and `pipeline.json`.

    Args:
        parser: the `ConfigParser` of an inference config whose device is the CPU.
        output_dir: an existing directory.
    """
    network = parser.get_parsed_content("network")
    if not isinstance(network, SegmentationNetwork):
        raise InputError("The config sets `ensemble`, which cannot be exported. Export each member.")
    require_weights(parser.get_parsed_content("model_info").weights)
    pipeline = _describe_pipeline(parser, network.metadata)
    # It warns of each torchvision operator if torchvision is not installed.
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)
    modules: dict[str, Any] = {"network": network, "localizer": network.locator}
    for name, model in pipeline["models"].items():
        _export_model(modules[name], model["input_shape"], output_dir / name)
    (output_dir / "pipeline.json").write_text(format_config(pipeline), encoding="utf-8")


def _describe_pipeline(parser: Any, metadata: ModelMetadata) -> dict[str, Any]:
    """Return the content of `pipeline.json`. docs/export.md explains each key."""
    model_info, inferer = map(parser.get_parsed_content, ("model_info", "inferer"))
    organs, geometry, grid = metadata.organs, asdict(metadata.geometry), metadata.grid or []
    refine = inferer.close_up and metadata.close_up
    batch_shape = [1, len(metadata.channels)]
    depth: Shape = ["depth"] if refine and grid[2:] else grid[2:]
    shapes: dict[str, Shape] = {"network": [*batch_shape, *grid[:2], *depth]}
    if not metadata.spacing:  # Training on patches leaves the localizer untrained.
        shapes["localizer"] = [*batch_shape, "width", "height", "depth"]
    transform_names = [
        type(transform).__name__
        for config_id in ("preprocessing", "postprocessing")
        for transform in parser.get_parsed_content(config_id).flatten().transforms
    ]

    def get_setting(name: str) -> Any:
        recorded = getattr(metadata, name)  # None in weights of formats 1 and 2
        return parser.get_parsed_content(name) if recorded is None else recorded

    return {
        "format_version": FORMAT_VERSION,
        "monai_ext": __version__,
        "weights_sha256": model_info.identity["weights_sha256"],
        "warnings": model_info.notes,
        "models": {
            name: {"input": INPUT_NAME, "input_shape": shape, "output": OUTPUT_NAME}
            for name, shape in shapes.items()
        },
        "channels": metadata.channels,
        "patch_spacing": metadata.spacing,
        "patch_overlap": passes.PATCH_OVERLAP,
        "custom_transforms": [name for name in transform_names if name not in STANDARD_TRANSFORMS],
        "labels": dict(enumerate(["background", *organs])),
        "trained_ids": get_label_ids(metadata.trained_organs, organs),
        "roi_ids": get_roi_organ_ids(organs, metadata.geometry),
        "long_ids": get_label_ids(geometry.pop("long_organs"), organs),
        "thin_ids": get_label_ids(geometry.pop("thin_organs"), organs),
        "tapering_ids": get_label_ids(TAPERING_ORGANS, organs),
        "multi_component_ids": get_label_ids(metadata.multi_component, organs),
        "window": metadata.window,
        "working_spacing": get_setting("working_spacing"),
        "whole_scan": get_setting("whole_scan"),
        "grid": grid,
        "refine": refine,
        "clean_up": inferer.clean_up,
        "max_roi_expansions": inferer.max_roi_expansions,
        **geometry,
        "localizer_size_multiple": localization.SIZE_MULTIPLE,
        "localizer_min_size": localization.MIN_SIZE,
        "max_gap_voxels": localization.MAX_GAP_VOXELS,
        "min_abdomen_ml": localization.MIN_ABDOMEN_ML,
        "min_localizer_dice": passes.MIN_LOCALIZER_DICE,
        "roi_expansion_mm": passes.ROI_EXPANSION_MM,
        "min_border_probability": passes.MIN_BORDER_PROB,
        "min_border_area_mm2": passes.MIN_BORDER_AREA_MM2,
        "slice_spacing_mm": passes.SLICE_SPACING_MM,
        "depth_multiple": passes.DEPTH_MULTIPLE if grid[2:] else 1,
        "refinement_weight": passes.REFINEMENT_WEIGHT,
        "blend_ramp_voxels": passes.BLEND_RAMP_VOXELS,
        "min_component_fraction": post.MIN_COMPONENT_FRACTION,
        "min_component_ml": post.MIN_COMPONENT_ML,
    }


def _export_model(network: nn.Module, shape: Shape, path: Path) -> None:
    """Write `path` with the suffixes `.pt2` and `.onnx`."""
    axis_names = {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
    image = torch.zeros([64 if isinstance(size, str) else size for size in shape])
    try:
        program = torch.export.export(
            _ProbabilityModel(network).eval().requires_grad_(False),
            (image,),
            dynamic_shapes=[dict.fromkeys(axis_names, torch.export.Dim.DYNAMIC)],
        )
    except Exception as error:  # Tracing runs the user's code.
        raise InputError(
            f"torch.export cannot trace the {path.name} at shape {shape}: {type(error).__name__}. Its "
            "layers and input_transforms must not branch on voxel values. For a fixed shape, set close_up to "
            "false in configs/inference.json."
        ) from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It contains this machine's paths.
    torch.onnx.export(
        program,
        f=path.with_suffix(".onnx"),
        input_names=[INPUT_NAME],
        output_names=[OUTPUT_NAME],
        dynamic_shapes=[axis_names],
        opset_version=ONNX_OPSET,
        external_data=False,
        verbose=False,
    )
    program.example_inputs = None
    torch.export.save(program, path.with_suffix(".pt2"))
