"""The inference pipeline: localization, header check, coarse and refinement passes, and ensembling."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from torch import Tensor, nn

from monai_ext.devices import INFERENCE_PRECISIONS, select_dtype
from monai_ext.errors import InputError, select_option
from monai_ext.inferers.calibration import add_dice_estimates
from monai_ext.inferers.diagnostics import (
    DIAGNOSTICS_KEY,
    NO_ABDOMEN_WARNING,
    NO_BODY_WARNING,
    InferenceDiagnostics,
    OrganQualityMetrics,
)
from monai_ext.inferers.ensemble import PredictionAccumulator
from monai_ext.inferers.header_check import HeaderCheck, HeaderCorrection
from monai_ext.inferers.localization import (
    EMPTY_LOCALIZATION,
    LocalizationResult,
    LocalizerPass,
    localize_organs,
)
from monai_ext.inferers.passes import CoarsePassResult, PassRunner, Prediction
from monai_ext.io.channels import CT_CHANNELS
from monai_ext.networks._fast.inference import compute_checksums, optimize_for_inference
from monai_ext.networks._fast.int8 import Int8OrganNet, can_run_int8
from monai_ext.networks.ensemble import Ensemble, get_members
from monai_ext.networks.metadata import ModelMetadata, SegmentationNetwork
from monai_ext.organs import get_label_ids
from monai_ext.transforms.io import GEOMETRY_INFO_KEY, REQUESTED_ORGANS_KEY, WINDOWING_KEY, Windowing
from monai_ext.transforms.resample import make_meta_tensor, unwrap_meta_tensor
from monai_ext.transforms.roi import compute_volume_bbox, get_roi_organ_ids


class _WorkingImage:
    """The image from `WindowScand`, (1, 1, i, j, k), adapted to the settings that each network records.

    It is used as it is where the weights do not record a setting, or if it has no `Windowing`.
    """

    def __init__(self, image: MetaTensor, device: torch.device) -> None:
        voxels, self.affine = unwrap_meta_tensor(image)
        self.device, self.voxels = device, voxels[0].to(device)
        self.windowing: Windowing | None = image.meta.get(WINDOWING_KEY)
        self.roi: np.ndarray | None = image.meta.get("box")
        self.requested_organs: list[str] | None = image.meta.get(REQUESTED_ORGANS_KEY)

    def needs_refinement(self, metadata: ModelMetadata) -> bool:
        """Return whether a thin organ is requested. The coarse pass is as accurate for the others."""
        organs = self.requested_organs
        return organs is None or not set(organs).isdisjoint(metadata.geometry.thin_organs)

    def check_channels(self, metadata: ModelMetadata) -> None:
        """Raise `InputError` unless the scan has the channels that the weights were trained on."""
        if self.windowing is not None:
            channels = [name for name, _ in self.windowing.scan.channels] or CT_CHANNELS
            if list(map(str.casefold, channels)) != list(map(str.casefold, metadata.channels)):
                raise InputError(
                    f"The weights were trained on {', '.join(metadata.channels)}, but the scan has "
                    f"{', '.join(channels)}. Use weights that were trained on those."
                )

    def get_volume(self, metadata: ModelMetadata) -> tuple[Tensor, np.ndarray]:
        """Return the working volume, (1, i, j, k), at the window and spacing of `metadata`, and affine."""
        if (windowing := self.windowing) is None:
            return self.voxels, self.affine
        spacing = windowing.spacing if metadata.working_spacing is None else metadata.working_spacing
        if (metadata.window, spacing) == (list(windowing.window), windowing.spacing):
            return self.voxels, self.affine
        voxels, affine = Windowing(windowing.scan, metadata.window, spacing).compute_volume()
        return voxels.to(self.device), affine

    def get_roi(self, metadata: ModelMetadata, world_transform: np.ndarray) -> np.ndarray | None:
        """Return the user's ROI, or the full scan for `whole_scan` weights, or None to run the localizer."""
        windowing = self.windowing
        if (
            windowing is None
            or metadata.whole_scan is None
            or (self.roi is not None and not windowing.whole_scan)
        ):
            return self.roi
        if metadata.whole_scan:
            return compute_volume_bbox(windowing.scan.array.shape, world_transform @ windowing.scan.affine)
        return None


class _CoarseStage(NamedTuple):
    """`localizer_pass` is None if the localizer did not run, and `result` if there is no abdomen."""

    runner: PassRunner
    localizer_pass: LocalizerPass | None
    result: CoarsePassResult | None


class OrganInferer(Inferer):
    """Compute organ probabilities on a grid over the abdomen, from one `WindowScand` image, (1, 1, i, j, k).

    The result is (1, 1 + organs, i, j, k), with that grid's affine and `InferenceDiagnostics` in its meta.
    A "box" in the image's meta overrides the localizer's ROI. The network is a trained `SegmentationNetwork`,
    whose metadata specifies the preprocessing, or an `Ensemble` of those. Weights that record a `spacing` run
    in sliding windows over the whole scan, which may have any modality and several channels.

    Args:
        precision: "auto" for the fastest that the device and weights allow, "int8", "float32", "bfloat16" or
            "float16".
        clean_up: remove each organ's spurious connected components.
        max_roi_expansions: how often the ROI may be expanded and segmented again if it truncates an organ.
        close_up: run the refinement pass, if the weights were trained for it.
        check_anatomy: check that the scan shows a body, and that its orientation and spacing fit the anatomy.
    """

    def __init__(
        self,
        precision: str = "auto",
        clean_up: bool = True,
        max_roi_expansions: int = 3,
        close_up: bool = True,
        check_anatomy: bool = True,
    ) -> None:
        select_option("precision", precision, INFERENCE_PRECISIONS)
        self.precision, self.clean_up, self.max_roi_expansions = precision, clean_up, max_roi_expansions
        self.close_up, self.check_anatomy = close_up, check_anatomy
        self._optimized: WeakKeyDictionary[nn.Module, tuple[tuple, nn.Module]] = WeakKeyDictionary()

    @torch.no_grad()
    def __call__(self, inputs: MetaTensor, network: SegmentationNetwork | Ensemble) -> MetaTensor:  # type: ignore[override]
        metadata, members = network.metadata, get_members(network)
        if not all(m.metadata.grid and m.metadata.trained_organs and m.locator for m in members):
            raise InputError(
                "The network has no trained weights. Train this bundle, or load a run's weights."
            )
        if len(inputs) != 1:
            raise InputError(f"The batch size must be 1, not {len(inputs)}, because scans differ in size.")
        image = _WorkingImage(inputs, members[0].card_bytes.device)
        for member in members:
            image.check_channels(member.metadata)
        # The primary member localizes the abdomen and checks the header for all members.
        primary = max(members, key=lambda m: (not m.metadata.whole_scan, len(m.metadata.trained_organs)))

        # Labeled scans, in training and evaluation, have no geometry info and are not checked.
        info = inputs.meta.get(GEOMETRY_INFO_KEY)
        rotation = np.eye(4) if info is None else info.rotation
        if info and self.check_anatomy and not primary.metadata.spacing and not info.body.has_fat:
            return _build_background(inputs, metadata, rotation, (NO_ABDOMEN_WARNING, NO_BODY_WARNING))
        stage, correction = self._run_coarse_stage(primary, image, rotation), HeaderCorrection()
        # Weights trained on phantoms are no basis for checking a patient's anatomy, or for quality metrics.
        if info and self.check_anatomy and stage.localizer_pass and not metadata.phantoms:
            correction = _check_header(HeaderCheck(stage.localizer_pass, info), stage)
            if not np.array_equal(correction.matrix, np.eye(4)):
                stage = self._run_coarse_stage(primary, image, correction.matrix @ rotation)
        if stage.result is None:
            return _build_background(inputs, metadata, rotation)

        world_transform = correction.matrix @ rotation
        prediction = self._finish_prediction(stage.runner, stage.result, image)
        if len(members) > 1:
            accumulator = PredictionAccumulator(metadata.organs, image.device)
            accumulator.add(primary.metadata, prediction)
            localization = stage.result.localization
            del stage, prediction  # Only one member's probabilities are in memory at a time.
            for member in members:
                if member is not primary:
                    shared = _share_localization(localization, primary.metadata, member.metadata)
                    accumulator.add(
                        member.metadata, self._predict_member(member, image, world_transform, shared)
                    )
            prediction = accumulator.compute_prediction(self.clean_up)
        result = make_meta_tensor(
            prediction.probabilities[None], np.linalg.solve(world_transform, prediction.affine)
        )
        result.meta[DIAGNOSTICS_KEY] = InferenceDiagnostics(
            metadata,
            correction.rotation @ rotation,
            correction.warnings,
            {} if metadata.phantoms else prediction.organ_metrics,
            prediction.truncated_ids,
        )
        return result

    def _run_coarse_stage(
        self,
        network: SegmentationNetwork,
        image: _WorkingImage,
        world_transform: np.ndarray,
        localization: LocalizationResult | None = None,
    ) -> _CoarseStage:
        """Run the coarse pass after the 4x4 `world_transform`, and first the localizer if it is needed."""
        metadata = network.metadata
        voxels, affine = image.get_volume(metadata)
        optimized = self._get_optimized(network, self.precision)
        runner = PassRunner(optimized, metadata, voxels, world_transform @ affine, self.clean_up)
        if (roi := image.get_roi(metadata, world_transform)) is not None:
            return _CoarseStage(runner, None, runner.run_coarse_pass(roi))
        localizer_pass = None
        if localization is None:
            localizer = self._get_optimized(network.locator, "float32")  # type: ignore[arg-type]
            localizer_pass = LocalizerPass(localizer, metadata.geometry, voxels, runner.affine)
            localization = localize_organs(
                localizer_pass,
                get_roi_organ_ids(metadata.organs, metadata.geometry),
                get_label_ids(metadata.multi_component, metadata.organs),
            )
        return _CoarseStage(
            runner, localizer_pass, runner.run_localized_pass(localization, self.max_roi_expansions)
        )

    def _finish_prediction(
        self, runner: PassRunner, coarse: CoarsePassResult, image: _WorkingImage
    ) -> Prediction:
        """Run the refinement pass if it is enabled and needed, and complete the organs' metrics."""
        metadata, localization = runner.metadata, coarse.localization
        should_refine = self.close_up and metadata.close_up and image.needs_refinement(metadata)
        prediction = runner.run_refinement_pass(coarse) if should_refine else coarse.prediction
        organ_metrics = dict(prediction.organ_metrics)
        for label_id, dice in coarse.localizer_dice.items():
            volume_ml = float((localization.label_ids == label_id).sum() * localization.voxel_mm3 / 1000)
            metrics = organ_metrics.get(label_id, OrganQualityMetrics())
            organ_metrics[label_id] = metrics._replace(localizer_dice=dice, localizer_ml=volume_ml)
        return prediction._replace(
            organ_metrics=add_dice_estimates(organ_metrics, metadata.organs, metadata.calibration)
        )

    def _predict_member(
        self,
        member: SegmentationNetwork,
        image: _WorkingImage,
        world_transform: np.ndarray,
        localization: LocalizationResult | None,
    ) -> Prediction | None:
        runner, _, coarse = self._run_coarse_stage(member, image, world_transform, localization)
        return None if coarse is None else self._finish_prediction(runner, coarse, image)

    def _get_optimized(self, network: SegmentationNetwork, precision: str) -> nn.Module:
        """Return the cached inference copy. It is checked, since training updates weights in place."""
        cache_key = (precision, network.card_bytes.device, compute_checksums(network))
        if network not in self._optimized or self._optimized[network][0] != cache_key:
            self._optimized[network] = cache_key, _optimize_network(network, precision)
        return self._optimized[network][1]


def _optimize_network(network: SegmentationNetwork, precision: str) -> nn.Module:
    if precision in ("auto", "int8") and can_run_int8(network):
        return Int8OrganNet(network)  # type: ignore[arg-type]
    if precision == "int8":
        raise InputError(
            "The precision int8 needs the unmodified weights of a shipped 3D bundle, an x86 CPU as the "
            "device, and the package openvino. Specify auto."
        )
    return optimize_for_inference(network, select_dtype(precision, network.card_bytes.device, training=False))


def _check_header(check: HeaderCheck, stage: _CoarseStage) -> HeaderCorrection:
    if (coarse := stage.result) is None:
        return check.find_correction(mean_dice=0)
    check.validate_slice_spacing(coarse.localization, coarse.localizer_dice, stage.runner.metadata.organs)
    return check.find_correction(float(np.mean(list(coarse.localizer_dice.values()))))


def _share_localization(
    localization: LocalizationResult, source: ModelMetadata, target: ModelMetadata
) -> LocalizationResult | None:
    """Convert `localization` to the label ids of `target`. None if `source` lacks an organ that it needs."""
    target_ids = _get_trained_roi_organs(target)
    if localization is EMPTY_LOCALIZATION or target_ids.keys() - _get_trained_roi_organs(source).keys():
        return None
    return localization.remap_labels([0, *(target_ids.get(organ, 0) for organ in source.organs)])


def _get_trained_roi_organs(metadata: ModelMetadata) -> dict[str, int]:
    """Return the label ids, by name, of the organs that determined the ROI in training."""
    label_ids = {metadata.organs[n - 1]: n for n in get_roi_organ_ids(metadata.organs, metadata.geometry)}
    return {organ: label_id for organ, label_id in label_ids.items() if organ in metadata.trained_organs}


def _build_background(
    inputs: MetaTensor, metadata: ModelMetadata, rotation: np.ndarray, warnings: tuple[str, ...] = ()
) -> MetaTensor:
    """Build the result for a scan without an abdomen: one voxel of background."""
    probabilities = torch.eye(1 + len(metadata.organs))[0].reshape(1, -1, 1, 1, 1)
    result = make_meta_tensor(probabilities, unwrap_meta_tensor(inputs)[1])
    result.meta[DIAGNOSTICS_KEY] = InferenceDiagnostics(metadata, rotation, warnings)
    return result
