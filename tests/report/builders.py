"""Builders of run directories with specified scores."""

import csv
import json

from monai_ext.io.tables import write_csv
from monai_ext.metrics.files import write_scores
from monai_ext.metrics.organ import RATIO_COLUMNS, get_length_columns


def build_score_rows(dice, protocol="native"):
    """Build score rows from {case: {organ: Dice}}. Distances, in any unit, are 10 * (1 - Dice)."""
    rows = []
    for case, organs in dice.items():
        for organ, value in organs.items():
            row = {
                "case": case,
                "organ": organ,
                "status": "found" if value else "missed",
                "protocol": protocol,
            }
            for unit in ("mm", "voxels"):
                avg_hausdorff, hd95, *trimap = get_length_columns(unit)
                row |= dict.fromkeys((*RATIO_COLUMNS, *trimap), value) | dict.fromkeys(
                    (avg_hausdorff, hd95), 10 - 10 * value
                )
            rows.append(row)
    return rows


def write_run(
    study,
    variant,
    rows=None,
    *,
    baseline=None,
    seed=0,
    fold=None,
    settings=None,
    val=0.5,
    finished=True,
    items=None,
):
    run_dir = study / "runs" / f"run{len(list(study.glob('runs/*'))):02}"
    run_dir.mkdir(parents=True)
    job = {
        "bundle": "unet",
        "variant": variant,
        "baseline": baseline,
        "seed": seed,
        "fold": fold,
        "settings": settings or {},
    }
    (run_dir / "job.json").write_text(json.dumps({"format_version": 1, **job}))
    history = [
        {"epoch": e, "loss": 1 / e, "val_mean_dice": None if e % 2 or not val else val * e / 6}
        for e in range(1, 7)
    ]
    write_csv(run_dir / "history.csv", history, list(history[0]))
    if finished:
        summary = {"parameters": 1017 if baseline else 1000, "best_val_dice": val, "train_seconds": 90.0}
        (run_dir / "summary.json").write_text(json.dumps({**summary, "finished": True}))
    if rows:
        write_scores(run_dir / "eval/scores.csv", rows)
        cases, organs = (list(dict.fromkeys(row[key] for row in rows)) for key in ("case", "organ"))
        items = items or [{"name": case, "image": "gone.nii.gz", "label": "gone.nii.gz"} for case in cases]
        (run_dir / "eval/cases.json").write_text(
            json.dumps({"organs": organs, "cases": items, "seconds_per_case": 2})
        )
    return run_dir


def build_liver_rows(dice, protocol="native"):
    return build_score_rows({f"p{n}": {"liver": float(value)} for n, value in enumerate(dice)}, protocol)


def read_table(path):
    """Read a report's CSV file without normalizing its headings."""
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
