"""The engine that segments whole scans, in validation, evaluation and inference."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from ignite.metrics import Metric
from monai.engines import IterationEvents, SupervisedEvaluator, default_metric_cmp_fn
from monai.inferers import Inferer
from monai.transforms import Transform

from monai_ext.datasets.loaders import PrefetchLoader
from monai_ext.distributed import init_process_group


class ScanEvaluator(SupervisedEvaluator):
    """A `SupervisedEvaluator` of one scan per iteration, which gives each scan to exactly one rank.

    As in MONAI, `state.output` ends as a list of one dictionary, with "image", "pred" and any "label", all
    channel-first. It is None for a scan that was skipped or failed. `state.item` is the data set's item.

    Attributes:
        on_failure: if a handler sets it, it receives the error of a scan, and the run continues.
        exit_stack: contexts that handlers enter here are exited when the run ends, also on an error.

    Args:
        device: the device of `network`.
        val_data_loader: yields each scan's dictionary, whose "image" has shape (1, i, j, k).
        network: the network, with its weights.
        inferer: maps a batch of one image and `network` to probabilities.
        postprocessing: transforms the scan's dictionary, which has those probabilities as "pred".
        val_handlers: objects with an `attach(evaluator)` method.
        key_val_metric: the Ignite metric by which weights are compared, under its name.
        additional_metrics: further Ignite metrics, by name.
        metric_cmp_fn: takes a value of the key metric and the best one, and tells whether it is better.
    """

    data_loader: PrefetchLoader
    network: Any

    def __init__(
        self,
        device: torch.device | str,
        val_data_loader: PrefetchLoader,
        network: torch.nn.Module,
        inferer: Inferer,
        postprocessing: Transform,
        val_handlers: Sequence | None = None,
        key_val_metric: dict[str, Metric] | None = None,
        additional_metrics: dict[str, Metric] | None = None,
        metric_cmp_fn: Callable = default_metric_cmp_fn,
    ) -> None:
        super().__init__(
            torch.device(device),
            val_data_loader,
            network,
            epoch_length=1,
            inferer=inferer,
            postprocessing=postprocessing,
            key_val_metric=key_val_metric,
            additional_metrics=additional_metrics,
            metric_cmp_fn=metric_cmp_fn,
            decollate=False,
        )
        self.postprocessing = postprocessing
        self.on_failure: Callable[[Exception], None] | None = None
        self.exit_stack = ExitStack()
        self.add_event_handler(Events.ITERATION_STARTED, self._skip_idle_rank)
        self._register_handlers(val_handlers or [])

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        init_process_group(self.state.device)
        self.state.epoch_length = max(len(self.data_loader.get_indices()), 1)
        self.state.metrics = {}
        with self.exit_stack:
            super().run(global_epoch)

    def segment(self, data: dict[str, Any]) -> dict[str, Any]:
        """Run the inferer and the post-processing on one preprocessed scan, without firing events."""
        return self.postprocessing({**data, "pred": self.inferer(data["image"][None], self.network)[0]})

    def _skip_idle_rank(self) -> None:
        # A rank without scans still has to reach the handlers that gather from all ranks.
        if self.state.batch is None:
            self.terminate_epoch()

    def _iteration(self, engine: Any, batchdata: Any) -> Any:
        self.state.item, preprocessed = batchdata
        try:
            data = preprocessed.result()
            return None if data is None else self._process_scan(data)
        except Exception as error:
            if self.on_failure is None:
                raise
            self.on_failure(error)
            return None

    def _process_scan(self, data: dict[str, Any]) -> list[dict[str, Any]]:
        if isinstance(label := data.get("label"), np.ndarray):
            data = {**data, "label": torch.from_numpy(label)[None]}
        state = self.state
        state.output = {
            key: data[key][None] for key in ("image", "label") if isinstance(data.get(key), torch.Tensor)
        }
        with self.mode(self.network):
            state.output["pred"] = self.inferer(state.output["image"], self.network)
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        state.batch, state.output = [data], [{**data, "pred": state.output["pred"][0]}]
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return state.output
