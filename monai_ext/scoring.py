"""Scoring of mask files from any tool against reference files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from monai_ext.datasets.bboxes import find_case_bbox, read_bboxes, reorient_bbox
from monai_ext.errors import InputError
from monai_ext.io.safe_write import OverwriteGuard
from monai_ext.metrics.cases import ScoreRow, score_case, validate_protocol
from monai_ext.metrics.files import write_scores
from monai_ext.metrics.pairing import find_cases, pair_cases
from monai_ext.metrics.sources import MaskSource, open_mask_source, read_aligned_pairs
from monai_ext.organs import ORGANS, normalize_organ_name

__all__ = ["Scores", "score_files"]

MAX_ORGANS = 255


@dataclass(frozen=True)
class Scores:
    """The result of `score_files`.

    Args:
        rows: the rows of the score file, one per case and organ.
        notes: messages about how the inputs were interpreted.
    """

    rows: list[ScoreRow]
    notes: list[str]


def score_files(
    predictions: str | Path,
    references: str | Path,
    scores_csv: str | Path,
    *,
    prediction_scheme: str | None = None,
    reference_scheme: str | None = None,
    organs: Sequence[str] | None = None,
    protocol: str = "native",
    boxes: str | Path | None = None,
) -> Scores:
    """Score every reference and write `scores_csv`. On invalid input, raise `InputError` and write nothing.

    Args:
        predictions: a mask or a directory of masks, in any format that docs/scoring.md lists.
        references: the reference masks, in the same formats.
        scores_csv: output path, for one row per case and organ.
        prediction_scheme: label scheme of the predictions, such as "totalsegmentator".
        reference_scheme: label scheme of the references.
        organs: organs to score. Defaults to all that the references annotate.
        protocol: "native", "box" or "paper".
        boxes: cropping.csv with the ROIs for "box" and "paper". Defaults to the one next to the references.
    """
    predictions, references, scores_csv = (
        Path(path).expanduser() for path in (predictions, references, scores_csv)
    )
    validate_protocol(protocol)
    _validate_output_path(scores_csv)
    output_files = OverwriteGuard(scores_csv.parent)
    prediction_paths, reference_paths, notes = _pair_paths(predictions, references)
    # A dataset.json does not describe a tool's output directory that is merely inside the dataset.
    levels = 2 if predictions.name.startswith("labels") else int(predictions.is_dir())
    dataset_json = _find_nearby_file(predictions, "dataset.json", levels)
    prediction_sources = {
        case: open_mask_source(path, prediction_scheme, dataset_json, "--prediction_scheme")
        for case, path in prediction_paths.items()
    }
    dataset_json = _find_nearby_file(references, "dataset.json")
    reference_sources = {
        case: open_mask_source(path, reference_scheme, dataset_json, "--reference_scheme")
        for case, path in reference_paths.items()
    }
    sources = [*prediction_sources.values()], [*reference_sources.values()]
    notes += _describe_sources("Predictions", sources[0]) + _describe_sources("References", sources[1])
    selected = _select_organs(organs, *sources, references)
    if not organs and (skipped := {organ for s in sources[1] for organ in s.scheme.ids} - set(selected)):
        notes.append(f"Not scored, as the predictions have no id for them: {', '.join(sorted(skipped))}.")
    lps_boxes = _read_case_boxes(boxes, protocol, references, reference_paths)

    rows, errors, unoriented = [], [], []
    for case, source in reference_sources.items():
        try:
            annotated = [organ for organ in selected if organ in source.scheme.ids]
            for pair in read_aligned_pairs(prediction_sources.get(case), source, annotated):
                reference = pair.reference
                box = reorient_bbox(lps_boxes[case], reference, source.path) if lps_boxes else None
                rows += score_case(
                    case, pair.prediction, reference.array, reference.spacing, pair.label_ids, box, protocol
                )
                if not pair.has_orientation and case not in unoriented:
                    unoriented.append(case)
        except InputError as error:
            errors.append(str(error))
    if errors:
        raise InputError("\n".join(errors))
    notes += output_files.back_up([scores_csv])
    with output_files.writing(scores_csv) as temporary_path:
        write_scores(temporary_path, rows)
    if unoriented:
        notes.append(f"Compared voxel for voxel, as a file has no orientation: {', '.join(unoriented)}.")
    false_positives = {row["organ"] for row in rows if row["status"] == "invented"}
    for organ in sorted(false_positives - {row["organ"] for row in rows if row["reference_ml"]}):
        notes.append(f"No reference has any {organ}. If it is not annotated, exclude it with --organs.")
    return Scores(rows, notes)


def _describe_sources(role: str, sources: list[MaskSource]) -> list[str]:
    notes = [f"{role} were read by {' and '.join(sorted({source.scheme_origin for source in sources}))}."]
    if unknown := sorted({name for source in sources for name in source.unknown_segments}):
        notes.append(f"{role} also contain segments with unknown organ names: {', '.join(unknown)}.")
    return notes


def _validate_output_path(path: Path) -> None:
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise InputError(f"{path}: scores are written as CSV. Specify a file name that ends in .csv.")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if b"case,organ,dice" not in file.readline(1000):
                raise InputError(f"{path}: exists and is not a score file. Specify another path.")


def _pair_paths(predictions: Path, references: Path) -> tuple[dict[str, Path], dict[str, Path], list[str]]:
    """Return the prediction paths and reference paths by reference name, and notes on unpaired cases."""
    prediction_paths, reference_paths = find_cases(predictions), find_cases(references)
    is_single_prediction = predictions in prediction_paths.values()
    if is_single_prediction and references in reference_paths.values():
        return dict.fromkeys(reference_paths, predictions), reference_paths, []
    paired = pair_cases(prediction_paths, reference_paths)
    if not paired:
        raise InputError(
            f"{predictions}: no prediction name, such as {next(iter(prediction_paths))}, matches a reference "
            f"name, such as {next(iter(reference_paths))}. Name each prediction after its reference."
        )
    if is_single_prediction:
        reference_paths = {case: reference_paths[case] for case in paired}
    notes, paired_paths = [], set(paired.values())
    if unpredicted := [case for case in reference_paths if case not in paired]:
        notes.append(f"No prediction, so given the worst scores: {', '.join(unpredicted)}.")
    if unused := [case for case, path in prediction_paths.items() if path not in paired_paths]:
        notes.append(f"No reference, so not scored: {', '.join(unused)}.")
    return paired, reference_paths, notes


def _find_nearby_file(masks: Path, name: str, levels: int = 2) -> Path | None:
    """Find the file `name` in the directory of `masks` or, if `levels` is 2, in its parent."""
    directory = masks.absolute() if masks.is_dir() else masks.absolute().parent
    return next(filter(Path.is_file, (directory / name, directory.parent / name)[:levels]), None)


def _select_organs(
    requested: Sequence[str] | None, predictions: list[MaskSource], references: list[MaskSource], path: Path
) -> list[str]:
    annotated = {organ for source in references for organ in source.scheme.ids}
    # A label scheme lists all that a tool predicts. With one file per organ, a missing file is a miss.
    sources = references if any(source.path.is_dir() for source in predictions) else predictions
    available = [*ORGANS, *(organ for source in sources for organ in source.scheme.ids)]
    names = map(normalize_organ_name, requested) if requested else filter(annotated.__contains__, available)
    selected = list(dict.fromkeys(names))
    unknown = [organ for organ in selected if organ not in annotated]
    if unknown or not selected:
        raise InputError(
            f"{path}: does not annotate {', '.join(unknown) or 'any predicted organ'}. "
            f"Choose --organs from: {', '.join(sorted(annotated))}."
        )
    if len(selected) > MAX_ORGANS:
        raise InputError(f"{path}: has {len(selected)} organs. Select at most {MAX_ORGANS} with --organs.")
    return selected


def _read_case_boxes(
    boxes: str | Path | None, protocol: str, references: Path, cases: dict[str, Path]
) -> dict[str, list[list[int]]]:
    if protocol == "native":
        if boxes:
            raise InputError(f"{boxes}: protocol 'native' uses no box. Set --protocol to box or paper.")
        return {}
    csv_path = Path(boxes) if boxes else _find_nearby_file(references, "cropping.csv")
    if csv_path is None:
        raise InputError(f"{references}: protocol {protocol!r} requires --boxes, the path of a cropping.csv.")
    all_boxes, case_boxes = read_bboxes(csv_path), {}
    for case, path in cases.items():
        publisher = "tcia" if "tcia" in path.absolute().parent.name.lower() else "synapse"
        if not (box := find_case_bbox(all_boxes, case, publisher)):
            raise InputError(f"{csv_path}: has no box for {case}. Add its row, or use --protocol native.")
        case_boxes[case] = box
    return case_boxes
