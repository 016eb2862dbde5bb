"""The training engine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from math import isnan
from typing import Any

import torch
from ignite.engine import Events
from ignite.metrics import Metric
from monai.engines import IterationEvents, SupervisedTrainer, default_metric_cmp_fn
from monai.handlers import LrScheduleHandler
from monai.inferers import Inferer
from monai.transforms import Transform
from monai.utils import is_scalar
from torch import Tensor
from torch.utils.data import DataLoader

from monai_ext.datasets.loaders import SeededBatchSampler
from monai_ext.devices import disable_tf32, select_dtype
from monai_ext.distributed import all_reduce_mean, get_rank
from monai_ext.engines.allocator import retain_freed_memory
from monai_ext.errors import InputError
from monai_ext.networks._fast.training import get_channels_last_format, use_optimized_layers

type Tensors = dict[str, Tensor]

# The batch keys of the localizer's inputs and labels start with this.
LOCALIZER_PREFIX = "overview"


@contextmanager
def _enable_cudnn_benchmark() -> Iterator[None]:
    """Let cuDNN benchmark its algorithms, unless determinism is on. `cudnn.flags` would reset other flags."""
    cudnn, previous = torch.backends.cudnn, torch.backends.cudnn.benchmark
    cudnn.benchmark = previous or not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled())
    try:
        yield
    finally:
        cudnn.benchmark = previous


def get_scalar_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return those of an engine's `metrics` that are single numbers other than NaN."""
    return {name: float(value) for name, value in metrics.items() if is_scalar(value) and not isnan(value)}


class HeadsInferer(Inferer):
    """Runs a network's heads and its localizer on a training batch.

    It returns each head's output for "image", (batch, 1, *grid), under the head's name. If the batch has an
    "overview", the localizer's logits for it are returned as "locator".
    """

    def __call__(self, inputs: Tensors, network: Any, auxiliary: bool = True) -> Tensors:  # type: ignore[override]
        outputs = network.forward_heads(inputs["image"], auxiliary)
        if LOCALIZER_PREFIX in inputs:
            outputs["locator"] = network.locator.forward_heads(inputs[LOCALIZER_PREFIX])["organs"]
        return outputs


class MultiTaskTrainer(SupervisedTrainer):
    """A `SupervisedTrainer` for a network with auxiliary heads and a localizer, which can be resumed.

    It fires MONAI's `IterationEvents`. `state.output` has "image", "label", "pred" (the organ logits),
    "loss" and each term as "loss_<head>", and is decollated before `MODEL_COMPLETED`. The losses stay on the
    device, so an iteration does not synchronize. After an epoch, `state.metrics` has their means.

    Args:
        device: the device of `network`.
        max_epochs: the length of the run.
        train_data_loader: its `batch_sampler` must be a `SeededBatchSampler`.
        network: the network, with its localizer.
        optimizer: an optimizer of all parameters of `network`.
        loss_function: maps the outputs and the batch to a dictionary with "loss", as `MultiTaskLoss` does.
        inferer: maps a batch and `network` to the outputs, by head.
        precision: "auto", "float32", "bfloat16" or "float16". Losses are always float32.
        auxiliary_interval: the auxiliary heads are trained in every n-th iteration.
        train_handlers: objects with an `attach(trainer)` method.
        locator_interval: the localizer is trained in every n-th iteration.
        postprocessing: transforms each item of `state.output` for the metrics.
        key_train_metric: the main Ignite metric, under its name.
        additional_metrics: further Ignite metrics, by name.
        metric_cmp_fn: takes a value of the key metric and the best one, and tells whether it is better.
    """

    data_loader: DataLoader
    network: Any
    inferer: Any

    def __init__(
        self,
        device: torch.device | str,
        max_epochs: int,
        train_data_loader: DataLoader,
        network: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_function: Callable,
        inferer: Inferer,
        precision: str = "auto",
        auxiliary_interval: int = 1,
        train_handlers: Sequence | None = None,
        locator_interval: int = 1,
        postprocessing: Transform | None = None,
        key_train_metric: dict[str, Metric] | None = None,
        additional_metrics: dict[str, Metric] | None = None,
        metric_cmp_fn: Callable = default_metric_cmp_fn,
    ) -> None:
        self.sampler: SeededBatchSampler = train_data_loader.batch_sampler  # type: ignore[assignment]
        super().__init__(
            device,
            max_epochs,
            train_data_loader,
            network,
            optimizer,
            loss_function,
            epoch_length=self.sampler.steps_per_epoch,
            prepare_batch=self._prepare_batch,
            inferer=inferer,
            postprocessing=postprocessing,
            key_train_metric=key_train_metric,
            additional_metrics=additional_metrics,
            metric_cmp_fn=metric_cmp_fn,
            decollate=False,  # MONAI's decollation calls `item()` on the loss.
        )
        if isinstance(loss_function, torch.nn.Module):
            loss_function.to(self.state.device)  # A stock loss may have class weights.
        self.dtype = select_dtype(precision, self.state.device, training=True)
        self.loss_scaler = torch.amp.GradScaler(self.state.device.type, enabled=self.dtype == torch.float16)
        self.auxiliary_interval, self.locator_interval = auxiliary_interval, locator_interval
        handlers = train_handlers or []
        self.lr_schedulers: list[Any] = [
            handler.lr_scheduler for handler in handlers if isinstance(handler, LrScheduleHandler)
        ]
        self.losses: list[Tensors] = []
        self.state.history, self.state.previous_seconds = [], 0.0
        self.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        self.add_event_handler(Events.ITERATION_STARTED, self._seed_epoch)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._finish_epoch)
        self.add_event_handler(Events.TERMINATE, self._complete_partial_epoch)
        self._register_handlers(handlers)

    def run(self) -> None:  # type: ignore[override]
        state = self.state
        if state.epoch >= state.max_epochs:
            return
        self.sampler.first_epoch, self.sampler.epochs = state.epoch, state.max_epochs
        with (
            retain_freed_memory() if state.device.type == "cpu" else nullcontext(),
            _enable_cudnn_benchmark(),
            disable_tf32(self.dtype),
            use_optimized_layers(self.network),
        ):
            super().run()

    def get_checkpoint(self) -> dict[str, Any]:
        """Return the state at the end of an epoch. Samples depend only on the seed and the epoch."""
        return {
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "loss_scaler": self.loss_scaler.state_dict(),
            "lr_schedulers": [scheduler.state_dict() for scheduler in self.lr_schedulers],
            "history": self.state.history,
        }

    def load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the state that `get_checkpoint` returned, on any device and in any precision."""
        state = self.state
        state.history, state.epoch = checkpoint["history"], len(checkpoint["history"])
        state.iteration = state.epoch * state.epoch_length
        self.network.load_state_dict(checkpoint["network"])
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        if checkpoint["loss_scaler"]:  # It is empty unless the run was in float16.
            self.loss_scaler.load_state_dict(checkpoint["loss_scaler"])
        for scheduler, saved_state in zip(
            self.lr_schedulers, checkpoint.get("lr_schedulers", []), strict=False
        ):
            scheduler.load_state_dict(saved_state)
        if "lr_schedulers" not in checkpoint:  # Up to 0.5.0, the schedule was a function of the iteration.
            for scheduler in self.lr_schedulers:
                scheduler.last_epoch, scheduler._step_count = state.iteration - 1, state.iteration + 1
                scheduler.step()

    def forward(self, batch: Tensors, auxiliary: bool = True) -> Tensors:
        """Return the network's outputs, by head, for a batch from `prepare_batch`."""
        with torch.autocast(self.state.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.inferer(batch, self.network, auxiliary)

    def compute_gradients(self, batch: Tensors, auxiliary: bool) -> tuple[Tensors, Tensors]:
        """Run the forward and backward passes, and return the outputs and the loss terms, by head.

        Handlers of the two events in between may replace "pred" and "loss" in `state.output`.
        """
        self.optimizer.zero_grad()
        outputs = self.forward(batch, auxiliary)
        output = self.state.output = {
            "image": batch["image"],
            "label": batch["label"],
            "pred": outputs["organs"],
        }
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        outputs["organs"] = output["pred"]
        terms = self.loss_function(outputs, batch)
        output["loss"] = terms["loss"]
        self.fire_event(IterationEvents.LOSS_COMPLETED)
        terms["loss"] = output["loss"]
        self.loss_scaler.scale(terms["loss"]).backward()
        return outputs, terms

    def step_optimizer(self) -> None:
        """Update the parameters from their gradients."""
        self.loss_scaler.step(self.optimizer)
        self.loss_scaler.update()

    def _prepare_batch(self, batchdata: Tensors, device: torch.device, non_blocking: bool = False) -> Tensors:
        """Move a batch to `device`. The localizer's crops and a 2D network's slices become batch items."""
        batch = {}
        for key, value in batchdata.items():
            value = value.to(device, non_blocking=non_blocking)
            if value.dim() == 5:
                if key.startswith(LOCALIZER_PREFIX):
                    value = value.flatten(0, 1)[:, None]
                elif self.network.spatial_dims == 2:
                    value = value.movedim(-1, 1).flatten(0, 1)
                value = value.to(memory_format=get_channels_last_format(value.dim() - 2))
            batch[key] = value
        return batch

    def _iteration(self, engine: Any, batchdata: Tensors) -> Any:
        state, step = self.state, self.state.iteration - 1
        if step % self.locator_interval:
            batchdata = {
                key: value for key, value in batchdata.items() if not key.startswith(LOCALIZER_PREFIX)
            }
        batch = self.prepare_batch(batchdata, state.device, self.non_blocking)
        outputs, terms = self.compute_gradients(batch, auxiliary=step % self.auxiliary_interval == 0)
        # DistributedDataParallel hooks only `forward`, not `forward_heads` or the localizer, and would have
        # to search each graph for unused branches. Overlapping some 35 MB of gradients would gain little.
        all_reduce_mean(
            parameter.grad for parameter in self.network.parameters() if parameter.grad is not None
        )
        self.fire_event(IterationEvents.BACKWARD_COMPLETED)
        self.step_optimizer()

        losses = {name if name == "loss" else f"loss_{name}": term.detach() for name, term in terms.items()}
        self.losses.append(losses)
        state.batch = [
            {"image": image, "label": label}
            for image, label in zip(batch["image"], batch["label"], strict=True)
        ]
        state.output = [
            {**item, "pred": logits, **losses}
            for item, logits in zip(state.batch, outputs["organs"].detach(), strict=True)
        ]
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return state.output

    def _seed_epoch(self) -> None:
        """Make dropout independent of a resume. Not at `EPOCH_STARTED`: a new data iterator draws a seed."""
        if not self.losses:
            torch.manual_seed(hash((self.sampler.seed, self.state.epoch, get_rank())))

    def _start_epoch(self) -> None:
        self.network.train()
        self.state.metrics = {}

    def _finish_epoch(self) -> None:
        state, network = self.state, self.network
        names = dict.fromkeys(name for losses in self.losses for name in losses)
        means = {
            name: torch.stack([losses[name] for losses in self.losses if name in losses]).mean()
            for name in names
        }
        self.losses = []
        all_reduce_mean(
            [*means.values(), *(buffer for buffer in network.buffers() if buffer.is_floating_point())]
        )
        # Checked once per epoch, since the check synchronizes with the GPU.
        tensors = [means["loss"], *network.parameters(), *network.buffers()]
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            raise InputError(
                f"The loss or the weights stopped being finite in epoch {state.epoch}. The weights saved "
                "before it are kept. Train again with a lower --learning_rate."
            )
        state.metrics = {name: mean.item() for name, mean in means.items()} | state.metrics
        state.learning_rate = self.optimizer.param_groups[0]["lr"]
        state.history.append({"epoch": state.epoch, **get_scalar_metrics(state.metrics)})

    def _complete_partial_epoch(self) -> None:
        """Have an epoch that a handler terminated midway validated and saved, like any other."""
        if self.losses:
            self.fire_event(Events.EPOCH_COMPLETED)
