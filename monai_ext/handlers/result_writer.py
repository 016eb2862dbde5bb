"""The handler that stores inference results, and reports progress and failures."""

import logging
import textwrap
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path
from typing import Any, NamedTuple

from ignite.engine import Events
from tqdm import tqdm

from monai_ext import distributed
from monai_ext.background import run_in_background
from monai_ext.engines.allocator import retain_freed_memory
from monai_ext.engines.evaluator import ScanEvaluator
from monai_ext.errors import FailedCasesError, InputError, describe_error, is_debug_enabled
from monai_ext.io.discovery import ScanSource
from monai_ext.io.files import get_case_name
from monai_ext.networks.weights import require_weights
from monai_ext.results.measurements import OK, format_table
from monai_ext.results.outputs import Outputs
from monai_ext.results.reason_codes import classify_error, describe_case
from monai_ext.results.segmentation import ModelInfo, Segmentation
from monai_ext.results.store import open_destination
from monai_ext.results.store.cohort import REVIEW_PAGE
from monai_ext.results.store.directory import DirectoryMovedError, ExportError, ResultsDirectory
from monai_ext.transforms.io import REQUESTED_ORGANS_KEY

logger = logging.getLogger(__name__)

SEGMENTED, REMEASURED, ALREADY_DONE = "segmented", "corrected and remeasured", "already done"
MAX_SUMMARY_LENGTH = 110


class CaseOutcome(NamedTuple):
    """`action` is None if the scan failed. With both an action and an `error`, only an export failed."""

    source: ScanSource
    action: str | None
    error: str | None = None
    error_code: str | None = None


class ResultWriter:
    """Write each scan's results while the next is segmented. Failures are raised together at the end.

    Args:
        output_dir: a results directory, or the path of a single mask.
        model: the description of the model.
        outputs: the files to write for each case in addition to its mask.
        on_case: called in a background thread with each case's JSON object, once its files are written.
    """

    def __init__(
        self,
        output_dir: Path,
        model: ModelInfo,
        outputs: Outputs,
        on_case: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        self.output_dir, self.model, self.outputs, self.on_case = output_dir, model, outputs, on_case

    def attach(self, evaluator: ScanEvaluator) -> None:
        evaluator.data_loader.skip = self._should_skip
        evaluator.on_failure = self._record_failure
        evaluator.logger.disabled = True  # Ignite would log each error before raising it.
        evaluator.add_event_handler(Events.STARTED, self._open_destination)
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._submit_write)
        evaluator.add_event_handler(Events.COMPLETED, self._finalize_batch)

    def _open_destination(self, evaluator: ScanEvaluator) -> None:
        require_weights(self.model.weights)
        items = evaluator.data_loader.dataset.data
        # A list written in the config has none of these attributes.
        sources = getattr(items, "sources", None) or [_get_source(item) for item in items]
        input_root, self._skipped, shard = (
            getattr(items, name, None) for name in ("root", "skipped", "shard")
        )
        if not sources:
            raise InputError("No scans were specified. Set --dataset_dir to a scan or a directory of scans.")
        self._destination = open_destination(self.output_dir, self.model, self.outputs, input_root, shard)

        def acquire_destination() -> list[ScanSource]:
            named_sources = self._destination.prepare(sources)
            evaluator.exit_stack.enter_context(self._destination.lock())
            return named_sources

        self._named_sources = dict(
            zip(sources, distributed.run_on_rank_zero(acquire_destination), strict=True)
        )
        self._is_single_scan, self._shard_size = len(sources) == 1, len(evaluator.data_loader.get_indices())
        if self._shard_size > 1:  # A single scan would gain little, at a higher peak memory.
            evaluator.exit_stack.enter_context(retain_freed_memory())
        self._outcomes: list[CaseOutcome] = []
        self._segmented_count = 0
        self._error: Exception | None = None
        self._pending_write = run_in_background(lambda: None)
        evaluator.exit_stack.callback(lambda: wait([self._pending_write]))
        self._start_time = time.monotonic()

    def _should_skip(self, item: dict[str, Any]) -> bool:
        """Return whether `item` is complete. Called before it is read, so this also adds its settings."""
        source = self._named_sources[_get_source(item)]
        if orientation := self._destination.get_orientation(source):
            model = self.model.with_default_orientation(orientation)
            item["orientation"] = model.identity["settings"]["orientation"]
        item[REQUESTED_ORGANS_KEY] = self._destination.list_organs(source)
        return self._destination.is_complete(source)

    def _record_failure(self, error: Exception) -> None:
        _raise_if_fatal(error)
        self._error = error

    def _submit_write(self, evaluator: ScanEvaluator) -> None:
        source, output = self._named_sources[_get_source(evaluator.state.item)], evaluator.state.output
        self._pending_write.result()  # Limits the queue to one scan if the disk is slow.
        data = {key: output[0][key] for key in ("scan", "pred", "probabilities")} if output else None
        failure = self._error and _build_failure(source, self._error)
        self._pending_write = run_in_background(self._write_case, source, data, failure)
        self._error = None

    def _write_case(
        self, source: ScanSource, data: dict[str, Any] | None, failure: CaseOutcome | None
    ) -> None:
        summary = REMEASURED if source.name in self._destination.remeasured_names else ALREADY_DONE
        outcome = failure or CaseOutcome(source, summary)
        if data is not None:
            try:
                result = self._destination.write(Segmentation(data, source, self.model), source.name)
                outcome, summary = CaseOutcome(source, SEGMENTED), self._format_summary(result)
            except Exception as error:
                _raise_if_fatal(error)
                outcome = _build_failure(source, error)
        self._outcomes.append(outcome)
        if self.on_case:
            record, mask_path = self._destination.read_case(source, self._get_stored_error(outcome))
            self.on_case(describe_case(record, mask_path, None if outcome.action else outcome.error_code))
        self._segmented_count += outcome.action == SEGMENTED
        if not self._is_single_scan:
            logger.info(f"{self._format_progress()} {source.name}: {'FAILED' if outcome.error else summary}")
        elif data is not None and outcome.error is None:
            logger.info(summary)

    def _get_stored_error(self, outcome: CaseOutcome) -> str | None:
        if outcome.action:
            return None
        # An error message can quote paths, file names and header values.
        is_redacted = self.outputs.pseudonym_key is not None
        return f"{outcome.error_code}: the command printed the details." if is_redacted else outcome.error

    def _format_summary(self, result: Segmentation) -> str:
        if not any(row["volume_ml"] for row in result.table):
            return result.reason
        if self._is_single_scan:
            return format_table(result.table) + ("" if result.status == OK else f"\nReview: {result.reason}")
        return OK if result.status == OK else textwrap.shorten(f"review. {result.reason}", MAX_SUMMARY_LENGTH)

    def _format_progress(self) -> str:
        count = len(self._outcomes)
        parts = [f"rank {distributed.get_rank()}"] if distributed.get_world_size() > 1 else []
        parts.append(f"{count}/{self._shard_size}")
        if self._segmented_count and count < self._shard_size:
            seconds_per_scan = (time.monotonic() - self._start_time) / self._segmented_count
            parts.append(f"{tqdm.format_interval(seconds_per_scan * (self._shard_size - count))} left")
        return f"[{', '.join(parts)}]"

    def _finalize_batch(self) -> None:
        self._pending_write.result()
        outcomes = sorted(
            distributed.all_gather_items(self._outcomes), key=lambda outcome: outcome.source.name
        )
        if distributed.get_rank() > 0:
            return
        errors = {outcome.source: self._get_stored_error(outcome) for outcome in outcomes}
        for message in self._destination.finalize(errors, self._skipped):
            logger.warning(message)
        counts = Counter(outcome.action for outcome in outcomes)
        if totals := [
            f"{counts[action]} {action}" for action in (SEGMENTED, REMEASURED, ALREADY_DONE) if counts[action]
        ]:
            logger.info(f"{', '.join(totals)}: {self.output_dir}")
        if isinstance(self._destination, ResultsDirectory) and not self._is_single_scan:
            logger.info(f"To see which cases need a review, open {self.output_dir / REVIEW_PAGE}")
        if failures := [(source.name, error) for source, _, error, _ in outcomes if error]:
            lines = [f"  {name}: {' '.join(error.splitlines())}" for name, error in failures]
            listing = "\n".join([f"{len(failures)} of {len(outcomes)} scans failed:", *lines])
            raise FailedCasesError(failures[0][1] if self._is_single_scan else listing)


def _get_source(item: dict[str, Any]) -> ScanSource:
    if "source" in item:
        return item["source"]
    return ScanSource(
        item.get("name") or get_case_name(item["image"]), Path(item["image"]), item.get("series")
    )


def _raise_if_fatal(error: Exception) -> None:
    if is_debug_enabled() or isinstance(error, DirectoryMovedError):
        raise error


def _build_failure(source: ScanSource, error: Exception) -> CaseOutcome:
    action = SEGMENTED if isinstance(error, ExportError) else None
    return CaseOutcome(source, action, describe_error(error), classify_error(error, source.path))
