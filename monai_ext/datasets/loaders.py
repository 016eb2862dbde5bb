"""The dataset, sampler and data loader that feed the engines."""

import hashlib
import logging
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import Dataset
from monai.transforms import Compose, RandomizableTrait
from torch import Tensor, nn
from torch.utils.data import Sampler, get_worker_info

from monai_ext import distributed
from monai_ext.background import run_in_background
from monai_ext.datasets.cache import CacheEntry, CaseCache
from monai_ext.datasets.cases import map_cases
from monai_ext.datasets.splits import get_repeat_count
from monai_ext.errors import InputError

logger = logging.getLogger(__name__)

MAX_READER_THREADS = 4
# The first cases sampled stay on the device: about a hundred on a GPU, and a dozen on a CPU, where the
# training step needs the memory and takes far longer than a cache read.
MAX_GPU_RESIDENT_BYTES, MAX_CPU_RESIDENT_BYTES = 2 * 2**30, 2**28
# Host memory for cases that do not fit in the disk cache.
MAX_UNCACHED_BYTES = 3 * 2**30


class SampleSpec(NamedTuple):
    """Everything that determines a training sample, so that neither workers nor a restart change it."""

    case_index: int
    seed: int = 0
    progress: float = 1.0
    step: int = 0


@dataclass
class LoadedCase:
    """A case's label summary. Its voxels are in `entry`, or else in `data`, or else recomputed."""

    annotated: list[bool]
    present_ids: list[int]
    entry: CacheEntry
    is_cached: bool
    data: dict | None = None


class CaseDataset(Dataset):
    """Cache the transforms before the first random one on disk, and apply the others to every sample.

    Index it with a `SampleSpec`, after calling `load`. The random transforms also receive the spec's
    "progress" and "step", and a random case as "cutmix_source" if that annotates the same organs: otherwise
    label 0 would have two meanings in the mix.

    Args:
        data: items from `load_dataset`. An item with `"repeats": n` is loaded once and sampled n times as
            often as the others.
        transform: its deterministic part must output the labels and "annotated", a flag per organ.
        device: the device of the random transforms. Worker processes use the CPU.
        label_key: the key of the labels.
    """

    transform: Compose

    def __init__(
        self,
        data: Sequence[dict],
        transform: Compose,
        device: torch.device | str = "cpu",
        label_key: str = "label",
    ) -> None:
        super().__init__(data, transform)
        self.device, self.label_key = device, label_key
        self.first_random_index = transform.get_index_of_first(lambda t: isinstance(t, RandomizableTrait))
        self.sampling_indices = np.repeat(np.arange(len(data)), list(map(get_repeat_count, data)))
        self.cases: list[LoadedCase] = []
        self._resident_cases: dict[int, dict] = {}
        self._resident_bytes = self._uncached_bytes = 0

    def load(self) -> list[str]:
        """Preprocess every case that is not cached, and return an error message for each unusable one."""
        self._settings = describe_transforms(self.transform.transforms[: self.first_random_index])
        self._uncached_bytes, cache = 0, CaseCache()
        thread_count = min(MAX_READER_THREADS, torch.get_num_threads())
        self.cases, errors = map_cases(lambda item: self._load_case(item, cache), self.data, thread_count)
        if recomputed_count := sum(not case.is_cached and case.data is None for case in self.cases):
            logger.warning(
                f"{recomputed_count} cases fit neither in memory nor in the cache, {cache.directory.path}, "
                "so they are read for every sample, which is slow. Set MONAI_EXT_CACHE to a private "
                "directory with more free space, or raise MONAI_EXT_CACHE_GB."
            )
        elif any(case.is_cached for case in self.cases):
            logger.info(f"Cases are cached in the private directory {cache.directory.path}; safe to delete.")
        return errors

    def get_organ_presence(self) -> list[bool]:
        """Return for each organ whether any case has a voxel labelled with it."""
        present_ids = {label_id for case in self.cases for label_id in case.present_ids}
        return [label_id in present_ids for label_id in range(1, len(self.cases[0].annotated) + 1)]

    def __getitem__(self, index: SampleSpec | int) -> dict[str, Tensor]:  # type: ignore[override]
        spec = index if isinstance(index, SampleSpec) else SampleSpec(index)
        if self.cases:
            case = self._get_case(spec.case_index)
            source_index = int(np.random.default_rng(spec.seed).choice(self.sampling_indices))
            if self.cases[source_index].annotated == self.cases[spec.case_index].annotated:
                case = {**case, "cutmix_source": self._get_case(source_index)}
        else:
            case = self._move_to_device(self._preprocess(self.data[spec.case_index]))
        self.transform.set_random_state(spec.seed)
        case = {**case, "progress": spec.progress, "step": spec.step}
        sample = self.transform(case, start=self.first_random_index)
        return {key: value for key, value in sample.items() if isinstance(value, Tensor)}

    def _preprocess(self, item: dict) -> dict:
        return self.transform(item, end=self.first_random_index)

    def _load_case(self, item: dict, cache: CaseCache) -> LoadedCase:
        entry = cache.get_entry(item, self._settings)
        summary_entry = entry.derive_entry(f"summary of {self.label_key}")
        if entry.exists() and (summary := summary_entry.read()):
            return LoadedCase(summary[0], summary[1], entry, is_cached=True)
        data = self._preprocess(item)
        summary = data["annotated"].tolist(), data[self.label_key].unique().tolist()
        summary_entry.write(summary)
        case = LoadedCase(*summary, entry, is_cached=entry.write(data))
        if not case.is_cached and self._uncached_bytes < MAX_UNCACHED_BYTES:
            case.data = data
            self._uncached_bytes += _count_bytes(data)
        return case

    def _get_case(self, index: int) -> dict:
        if get_worker_info():
            return self._fetch_case(index)
        case = self._resident_cases.get(index) or self._move_to_device(self._fetch_case(index))
        is_cpu = torch.device(self.device).type == "cpu"
        max_bytes = MAX_CPU_RESIDENT_BYTES if is_cpu else MAX_GPU_RESIDENT_BYTES
        if index not in self._resident_cases and self._resident_bytes < max_bytes:
            self._resident_cases[index] = case
            self._resident_bytes += _count_bytes(case)
        return case

    def _fetch_case(self, index: int) -> dict:
        case, item = self.cases[index], self.data[index]
        if data := case.data or case.entry.read():
            return data
        entry = CaseCache(case.entry.directory).get_entry(item, self._settings)
        if case.entry.key and entry.key and entry.key != case.entry.key:
            raise InputError(
                f"{item['image']}: the scan or its labels changed during training, and the previous version "
                "is no longer cached. Restore the files to resume."
            )
        return entry.read_or_compute(lambda: self._preprocess(item))

    def _move_to_device(self, case: dict) -> dict:
        device = "cpu" if get_worker_info() else self.device
        return {key: value.to(device) if isinstance(value, Tensor) else value for key, value in case.items()}


class SeededBatchSampler(Sampler[list[SampleSpec]]):
    """Yield this rank's batches of `SampleSpec`s endlessly. An epoch covers every case in full batches.

    Args:
        dataset: the training cases.
        batch_size: samples per step and rank.
        seed: determines every sample, together with the epoch.
        repeats: samples of each case per epoch, multiplied by the case's own "repeats".
    """

    def __init__(self, dataset: CaseDataset, batch_size: int, seed: int, repeats: int = 1) -> None:
        self.case_indices = np.tile(dataset.sampling_indices, repeats)
        self.batch_size, self.seed = batch_size, seed
        self.first_epoch, self.epochs = 0, 1

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.case_indices) / (self.batch_size * distributed.get_world_size()))

    def __iter__(self) -> Iterator[list[SampleSpec]]:
        for epoch in count(self.first_epoch):
            yield from self.get_batches(epoch)

    def get_batches(self, epoch: int) -> list[list[SampleSpec]]:
        """Return this rank's batches of the 0-based `epoch`."""
        rng = np.random.default_rng([self.seed, epoch])
        shape = (self.steps_per_epoch, distributed.get_world_size(), self.batch_size)
        indices = np.resize(rng.permutation(self.case_indices), shape)
        batches = np.stack([indices, rng.integers(2**31, size=shape)], axis=-1)[:, distributed.get_rank()]
        progress = (epoch + 1) / self.epochs
        return [
            [SampleSpec(index, seed, progress, step) for index, seed in batch]
            for step, batch in enumerate(batches.tolist(), start=epoch * self.steps_per_epoch)
        ]


class PrefetchLoader:
    """Yield this rank's items, each with a future of its preprocessing, which runs one scan ahead.

    The future's result is None for an item for which `skip` returns True.

    Args:
        dataset: the scans, with their preprocessing.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.skip: Callable[[dict], bool] = lambda item: False

    def get_indices(self) -> list[int]:
        """Return the indices of this rank's items."""
        return distributed.get_shard(range(len(self.dataset)))

    def __iter__(self) -> Iterator[tuple[dict, Future] | None]:
        indices = self.get_indices()
        if not indices:
            yield None  # An idle rank must still reach the handlers that synchronize all ranks.
            return
        futures = [run_in_background(self._load_item, indices[0])]
        for position, index in enumerate(indices, start=1):
            wait(futures)
            futures += [run_in_background(self._load_item, i) for i in indices[position : position + 1]]
            yield self.dataset.data[index], futures.pop(0)

    def _load_item(self, index: int) -> Any:
        return None if self.skip(self.dataset.data[index]) else self.dataset[index]


def describe_transforms(transforms: Sequence[Any]) -> list[Any]:
    """Return each transform's class name and attributes, for a cache key.

    The cache tracks only this package's source, so any other transform gives a key that never recurs.
    """
    if any(not type(transform).__module__.startswith("monai_ext.") for transform in transforms):
        return [uuid.uuid4().hex]
    return [
        (type(transform).__name__, {key: _describe_value(value) for key, value in vars(transform).items()})
        for transform in transforms
    ]


def _describe_value(value: Any) -> Any:
    if not isinstance(value, nn.Module):
        return value.tolist() if hasattr(value, "tolist") else value
    digest = hashlib.sha256()
    for tensor in value.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def _count_bytes(case: dict) -> int:
    return sum(value.nbytes for value in case.values() if isinstance(value, Tensor | np.ndarray))
