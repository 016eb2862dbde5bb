"""The outlier rule of review.html, and the slices of a preview."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from monai_ext.io.masks import get_organ_color
from monai_ext.results import Outputs
from monai_ext.results.quality_control import QCResult
from monai_ext.results.store.cohort import write_review_page
from monai_ext.results.store.records import CaseRecord
from monai_ext.visualization import LINE_HEIGHT, PADDING, PANEL_SIZE
from tests.results.test_corrections import BLOCKS, Case


def find_outlier_cases(path, volumes):
    organs = [f"organ{index}" for index in range(volumes.shape[1])]
    fields = {"source": "", "series": "", "model": {}, "path_digest": "", "qc": QCResult("ok", "", 0)}
    tables = (
        [{"organ": organ, "volume_ml": ml, "status": "ok"} for organ, ml in zip(organs, row, strict=True)]
        for row in volumes.tolist()
    )
    write_review_page(path, [CaseRecord(name="a", organs=table, **fields) for table in tables], organs)
    data = json.loads(re.search('application/json">(.*)</script>', path.read_text("utf-8"))[1])
    low, high = np.transpose([organ["inlierRange"] for organ in data["organs"]])
    return np.flatnonzero(((volumes < low) | (volumes > high)).any(axis=1)).tolist()


@pytest.mark.parametrize("case_count", [10, 20, 500])
def test_outlier_rule_selects_at_most_tenth_of_heavy_tailed_cohort(tmp_path, case_count):
    volumes = 100 * np.exp(0.3 * np.random.default_rng(0).standard_t(3, (case_count, 14)).clip(-12, 12))
    volumes[3, 5] *= 1e4
    outliers = find_outlier_cases(tmp_path / "review.html", volumes)
    assert 3 in outliers and len(outliers) <= case_count / 10


def test_outlier_rule_accepts_usual_variation_in_uniform_cohort(tmp_path):
    volumes = np.full((12, 14), 100.0)
    volumes[0] = 150
    assert find_outlier_cases(tmp_path / "review.html", volumes) == []


@pytest.mark.parametrize("organ", ["gallbladder", "spleen"])
def test_preview_shows_flagged_organ_in_every_plane(tmp_path, monkeypatch, organ):
    monkeypatch.setattr("tests.results.test_corrections.Outputs", lambda preview: Outputs())
    case = Case(tmp_path, flagged_id=list(BLOCKS).index(organ) + 1)
    pixels = np.asarray(Image.open(case.output_dir / "previews/a.png"))[: PADDING + LINE_HEIGHT + PANEL_SIZE]
    for panel in np.array_split(pixels, 3, axis=1):
        assert (panel == get_organ_color(organ)).all(axis=2).any()
