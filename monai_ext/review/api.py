"""The viewer's HTTP endpoints. A request selects a case by its id, and never contains a path."""

import json
from concurrent.futures import Future
from dataclasses import replace
from functools import lru_cache
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from monai_ext.background import run_in_background
from monai_ext.errors import InputError
from monai_ext.io.masks import get_organ_color
from monai_ext.io.safe_write import compute_text_digest
from monai_ext.results.measurements import NOT_TRAINED
from monai_ext.results.outputs import get_mask_file, get_preview_file
from monai_ext.results.quality_control import FAILED, get_flagged_rows
from monai_ext.results.store import decisions
from monai_ext.results.store.cohort import read_cohort
from monai_ext.results.store.records import CaseRecord, get_record_file
from monai_ext.review.cases import CaseLoader, LoadedCase
from monai_ext.review.tables import TableUpdater

# The previous, the current and the prefetched case. One of 1,500 slices takes about 1 GB.
CACHED_CASE_COUNT = 3
MAX_COMMENT_LENGTH = 2000
UNMEASURED_NOTE = (
    "The mask file has changed since it was measured. "
    "Run `segment` again to update its volumes, flags and decisions in the tables."
)


class ReviewApi:
    """Serve the cases of `loader`, and store decisions about them."""

    def __init__(self, loader: CaseLoader) -> None:
        self._loader, self.results_dir = loader, loader.results_dir
        self._cases: dict[str, CaseRecord] = {}
        self._start_loading = lru_cache(CACHED_CASE_COUNT)(self._load_in_background)
        if not any(case.organs for case in self._read_cases().values()):
            raise InputError(
                f"{self.results_dir}: has no segmented case. Give the output directory of `segment`."
            )
        self.tables = TableUpdater(self.results_dir)
        self.routes = [
            Route("/cases", self.list_cases),
            Route("/cases/{case}", self.get_case),
            Route("/cases/{case}/preview", self.get_preview),
            Route("/cases/{case}/{version}/slices/{axis:int}/{index:int}", self.get_slice),
            Route("/cases/{case}/{version}/decisions", self.add_decision, methods=["POST"]),
            Route("/cases/{case}/decisions/{decision}", self.delete_decision, methods=["DELETE"]),
        ]

    def list_cases(self, request: Request) -> Response:
        """List the cases, worst first. Failures have no mask to review, and come last."""
        return _encode_json([_summarize_case(case) for case in self._read_cases().values()])

    def get_case(self, request: Request) -> Response:
        """Describe a case's grid, organs and decisions, once its voxels are in memory."""
        case, version = self._load_case(request)
        return _encode_json(self._describe_case(case, version))

    def get_preview(self, request: Request) -> Response:
        """Return the image that the page shows while a scan loads, if `segment` wrote one."""
        path = self.results_dir / get_preview_file(self._get_summary(request).name)
        return FileResponse(path) if path.is_file() else Response(status_code=204)

    def get_slice(self, request: Request) -> Response:
        case, _ = self._load_case(request)
        axis, index = request.path_params["axis"], request.path_params["index"]
        if axis >= case.image.ndim or index >= case.image.shape[axis]:
            raise HTTPException(404, f"axis={axis}, index={index} is outside the shape {case.image.shape}.")
        return Response(case.encode_slice(axis, index), media_type="application/octet-stream")

    async def add_decision(self, request: Request) -> Response:
        """Append the body's `organ`, `decision` and `comment` to the history, and respond once stored."""
        try:
            body = await request.json()
        except ValueError:
            body = None
        return await run_in_threadpool(self._store_decision, request, body)

    def delete_decision(self, request: Request) -> Response:
        """Remove one entry from the case's history, which restores the decision that it superseded."""
        with decisions.edit_history(self.results_dir, self._get_summary(request).name) as history:
            history[:] = [entry for entry in history if entry["id"] != request.path_params["decision"]]
        self.tables.request_update()
        return Response(status_code=204)

    def _store_decision(self, request: Request, body: Any) -> Response:
        case, version = self._load_case(request)
        match body:
            case {
                "organ": str(organ),
                "decision": decisions.ACCEPTED | decisions.REJECTED | "",
                "comment": str(comment),
            } if (
                organ in (decisions.WHOLE_CASE, *_get_trained_organs(case.record))
                and len(comment) <= MAX_COMMENT_LENGTH
            ):
                entry = decisions.build_decision(case.record, organ, body["decision"], comment)
            case _:
                raise HTTPException(
                    400,
                    f"Invalid organ or decision, or a comment of over {MAX_COMMENT_LENGTH} characters.",
                )
        with decisions.edit_history(self.results_dir, case.record.name) as history:
            history.append(entry)
        self.tables.request_update()
        return _encode_json({"id": entry["id"], "case": self._describe_case(case, version)})

    def _read_cases(self) -> dict[str, CaseRecord]:
        cases = sorted(
            read_cohort(self.results_dir),
            key=lambda case: (case.qc.status == FAILED, -case.qc.review_priority),
        )
        self._cases = {_get_case_id(case): case for case in cases}
        return self._cases

    def _get_summary(self, request: Request) -> CaseRecord:
        if (summary := self._cases.get(request.path_params["case"])) is None:
            raise HTTPException(404, "The results directory has no such case. Reload the page.")
        if summary.qc.status == FAILED:
            raise InputError(f"Segmentation failed. {summary.qc.reason}")
        return summary

    def _load_case(self, request: Request) -> tuple[LoadedCase, str]:
        """Return the requested case and the version of its files, which must match the request's, if any."""
        name = self._get_summary(request).name
        stats = [(self.results_dir / file).stat() for file in (get_mask_file(name), get_record_file(name))]
        version = compute_text_digest([(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats])[:16]
        if request.path_params.get("version", version) != version:
            raise HTTPException(409, "The case changed on disk, and was reloaded. Look at it again.")
        future = self._start_loading(name, version)
        if future.exception():
            self._start_loading.cache_clear()  # The next request retries.
        return future.result(), version

    def _load_in_background(self, name: str, version: str) -> Future[LoadedCase]:
        # Caching the future lets a request wait for a prefetch that is under way.
        return run_in_background(self._loader.load_case, name)

    def _describe_case(self, case: LoadedCase, version: str) -> dict[str, Any]:
        record = replace(case.record, duplicate_of=self._cases[_get_case_id(case.record)].duplicate_of)
        decided = decisions.apply_decisions(record, decisions.read_history(self.results_dir, record.name))
        flagged = [row["organ"] for row in get_flagged_rows(record.organs)]
        rows = {row["organ"]: row for row in decided.organs}
        notes = list(record.notes)
        notes += [f"The same scan as the case {record.duplicate_of}."] if record.duplicate_of else []
        notes += [] if case.is_measured else [UNMEASURED_NOTE]
        return _summarize_case(decided) | {
            "version": version,
            "comment": decided.comment,
            "reason": record.qc.reason,
            "notes": notes,
            "tableError": self.tables.error,
            "shape": case.image.shape,
            "spacing": case.spacing_mm,
            "organs": [
                rows[organ]
                | {
                    "isFlagged": organ in flagged,
                    "color": get_organ_color(organ),
                    "center": case.centers.get(organ),
                }
                for organ in dict.fromkeys([*flagged, *_get_trained_organs(record)])
            ],
        }


def _get_case_id(case: CaseRecord) -> str:
    return compute_text_digest(case.name)[:16]


def _get_trained_organs(case: CaseRecord) -> list[str]:
    return [row["organ"] for row in case.organs if row["status"] != NOT_TRAINED]


def _summarize_case(case: CaseRecord) -> dict[str, Any]:
    return {"id": _get_case_id(case), "name": case.name, "status": case.qc.status, "decision": case.decision}


def _encode_json(content: object) -> Response:
    # Unlike Starlette's JSONResponse, this escapes the surrogates of a name that is not UTF-8.
    return Response(json.dumps(content), media_type="application/json")
