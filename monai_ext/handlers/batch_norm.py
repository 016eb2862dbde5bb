"""Freezing of batch normalization statistics during training."""

from itertools import chain, islice

import torch
from ignite.engine import Events
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import default_collate

from monai_ext.distributed import all_reduce_mean
from monai_ext.engines.trainer import MultiTaskTrainer


class BatchNormFreezer:
    """Makes batch normalization layers use fixed statistics for the last part of training.

    With small batches these layers adapt to each scan, which they cannot do at inference.

    Args:
        start: the fraction of the run after which the statistics are recomputed and frozen, or None for
            never. With 0, those of the initial weights are kept, as a few scans' would not generalize.
        batches: the number of batches from which they are recomputed.
    """

    def __init__(self, start: float | None, batches: int = 24) -> None:
        self.start, self.batches = start, batches
        self.frozen_layers: list[_BatchNorm] = []

    def attach(self, trainer: MultiTaskTrainer) -> None:
        if self.start is not None:
            trainer.add_event_handler(Events.EPOCH_STARTED, self._start_epoch, self.start)
            # At every iteration, since a validation puts the whole network back in training mode.
            trainer.add_event_handler(Events.ITERATION_STARTED, self._freeze)

    def _start_epoch(self, trainer: MultiTaskTrainer, start: float) -> None:
        first_frozen_epoch = int(start * trainer.state.max_epochs) + 1
        if trainer.state.epoch < first_frozen_epoch:
            return
        self.frozen_layers = [layer for layer in trainer.network.modules() if isinstance(layer, _BatchNorm)]
        if trainer.state.epoch == first_frozen_epoch:
            self._freeze()
            if layers := [
                layer for layer in self.frozen_layers if start > 0 or not layer.num_batches_tracked
            ]:
                self._recompute_statistics(trainer, layers)

    def _freeze(self) -> None:
        for layer in self.frozen_layers:
            layer.training = False

    @torch.no_grad()
    def _recompute_statistics(self, trainer: MultiTaskTrainer, layers: list[_BatchNorm]) -> None:
        momenta = [layer.momentum for layer in layers]
        for layer in layers:
            layer.train().reset_running_stats()
            layer.momentum = None  # A cumulative average.
        epochs = range(trainer.state.epoch - 1, trainer.state.max_epochs)
        for specs in islice(chain.from_iterable(map(trainer.sampler.get_batches, epochs)), self.batches):
            batch = default_collate([trainer.data_loader.dataset[spec] for spec in specs])
            trainer.forward(trainer.prepare_batch(batch, trainer.state.device))
        all_reduce_mean(
            buffer for layer in layers for buffer in layer.buffers() if buffer.is_floating_point()
        )
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum
