"""Segmentation from Python, through a bundle's inference config."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from monai_ext.devices import INFERENCE_PRECISIONS
from monai_ext.errors import InputError, ResourceError, plain_input_errors, select_option
from monai_ext.io.discovery import find_single_scan, group_channel_files
from monai_ext.networks.weights import require_weights
from monai_ext.results.segmentation import Segmentation
from monai_ext.results.store import save_result
from monai_ext.results.transforms import SKIP_QC_KEY
from monai_ext.workflows.launcher import load_workflow, run_config
from monai_ext.zoo.catalog import Bundles, find_members


class Segmenter:
    """Load a bundle once, and segment one scan per call.

    Args:
        bundle: a catalog name, a run directory, or a zip that `pack` wrote. A list of those, or a study
            directory, is an ensemble.
        settings: overrides of the inference config, such as `device="cpu"` or `keep_organs=["liver"]`.
    """

    def __init__(self, bundle: Bundles = "unet_tsd", **settings: Any) -> None:
        parser = load_workflow(*_resolve_inference_config(bundle, settings), bundle_logging=False).parser
        with plain_input_errors():
            self._model_info, self._outputs, self._preprocessing, self._evaluator = map(
                parser.get_parsed_content, ("model_info", "outputs", "preprocessing", "evaluator")
            )
        require_weights(self._model_info.weights)
        self._series, self._channels = settings.get("series"), parser["channels"]
        self.organs: list[str] = self._model_info.organs

    def __call__(self, image: Any, series: str | int | None = None) -> Segmentation:
        """Segment one scan.

        Args:
            image: the path of a file, DICOM directory or zip; or a nibabel, SimpleITK, `MetaTensor` or
                `Volume` image.
            series: the DICOM series to segment, if `image` contains several.
        """
        item, source = {"image": image}, None
        if isinstance(image, str | Path):
            series = self._series if series is None else series
            source = find_single_scan(
                Path(image).expanduser().absolute(), None if series is None else str(series)
            )
            (source,) = group_channel_files([source], self._channels)
            item = {"image": source.path, "series": source.series}
        with plain_input_errors():
            data = self._evaluator.segment(self._preprocessing(item | {SKIP_QC_KEY: True}))
        save_fn = partial(save_result, outputs=self._outputs)
        return Segmentation(data, source, self._model_info, save_fn, input_image=image)


def segment_files(
    scans: str | Path, output: str | Path, bundle: Bundles = "unet_tsd", **settings: Any
) -> None:
    """Segment `scans` and write the results, as `python -m monai.bundle run` does with the inference config.

    Args:
        scans: a file, a DICOM directory or zip, or a directory of those.
        output: a results directory, or the path of one mask, ending in .nii.gz or .seg.nrrd.
        bundle: as for `Segmenter`.
        settings: overrides of the inference config, such as `shard="3/8"`, or `on_case=function` to receive
            each case's JSON object.

    Raises:
        FailedCasesError: at the end, if any scan failed.
    """
    # MONAI would parse a string that starts with $ or @ as an expression.
    paths = {"dataset_dir": Path(scans), "output_dir": Path(output)}
    run_config(*_resolve_inference_config(bundle, settings | paths))


def _resolve_inference_config(bundle: Bundles, settings: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
    """Validate `settings`, and return the first member's inference config with its overrides."""
    members = find_members(bundle)
    select_option("precision", settings.get("precision", "auto"), INFERENCE_PRECISIONS)
    _check_device(settings.get("device", "cpu"))
    ensemble = {"ensemble": members} if len(members) > 1 else {}
    return members[0] / "configs" / "inference.json", settings | ensemble


def _check_device(device: Any) -> None:
    try:
        parsed_device = torch.device(device)
    except RuntimeError as error:
        raise InputError(f"Unknown device '{device}'. Specify cpu, or a GPU such as cuda:0.") from error
    try:
        torch.empty(1, device=parsed_device)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ResourceError(f"The device '{device}' is unavailable ({cause}). Specify cpu.") from error
