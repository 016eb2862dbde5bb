"""Edits to the mask of a synthetic case whose gallbladder is flagged, seen by `segment` and by `measure`."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from monai_ext.inferers.diagnostics import (
    DIAGNOSTICS_KEY,
    DiceEstimate,
    InferenceDiagnostics,
    OrganQualityMetrics,
)
from monai_ext.io import read_scan
from monai_ext.io.discovery import ScanSource
from monai_ext.io.tables import read_csv
from monai_ext.results import Outputs, measure_files
from monai_ext.results.segmentation import ModelInfo, Segmentation
from monai_ext.results.store.directory import ResultsDirectory
from monai_ext.results.store.records import read_record

AFFINE = np.diag([5.0, 5.0, 5.0, 1.0])
BLOCKS = {
    "spleen": np.s_[4:14, 4:16, 20:32],
    "left_kidney": np.s_[8:18, 6:16, 4:14],
    "gallbladder": np.s_[34:40, 34:40, 6:12],
    "liver": np.s_[30:56, 10:36, 16:34],
    "right_kidney": np.s_[42:52, 6:16, 4:14],
}
ORGANS = list(BLOCKS)
MODEL = ModelInfo(Path("model.pt"), ORGANS, ORGANS, ORGANS, {"trained_organs": ORGANS})
PREDICTED_STATUSES = dict.fromkeys(ORGANS, "ok") | {"gallbladder": "doubtful"}


class Case:
    def __init__(self, directory, warnings=(), flagged_id=3):
        self.source, self.output_dir = ScanSource("a", directory / "a.nii", None), directory / "out"
        self.mask_path, self.record_path = self.output_dir / "a.nii.gz", self.output_dir / "records/a.json"
        self.labels = np.zeros((60, 48, 40), np.uint8)
        for label_id, block in enumerate(BLOCKS.values(), 1):
            self.labels[block] = label_id
        noise = np.random.default_rng(0).integers(-20, 20, self.labels.shape)
        image = np.array([-90, 100, 150, 20, 110, 150])[self.labels] + noise
        nib.save(nib.Nifti1Image(image.astype(np.int16), AFFINE), self.source.path)
        estimates = {n: DiceEstimate(0.1 if n == flagged_id else 0.99, 0.7, True) for n in range(1, 6)}
        metrics = {n: OrganQualityMetrics(estimate=estimate) for n, estimate in estimates.items()}
        diagnostics = InferenceDiagnostics(None, np.eye(4), warnings, metrics)
        labels = torch.from_numpy(self.labels)
        one_hot = torch.eye(6)[labels.long()].movedim(-1, 0)
        data = {"scan": read_scan(self.source.path), "pred": labels[None]}
        data["probabilities"] = MetaTensor(one_hot, meta={DIAGNOSTICS_KEY: diagnostics})
        store = self.open_store()
        with store.lock():
            store.write(Segmentation(data, self.source, MODEL), "a")

    def open_store(self, model=MODEL):
        return ResultsDirectory(self.output_dir, model, Outputs(preview=False))

    def save_edit(self, labels):
        """Return the case's row and the organs' statuses, which `measure` and a rerun must agree on."""
        nib.save(nib.Nifti1Image(labels.astype(np.int16), AFFINE), self.mask_path)
        rows = measure_files(self.source.path, self.output_dir, self.output_dir.parent / "table.csv").rows
        store = self.open_store()
        with store.lock():
            assert store.is_complete(self.source)
            store.finalize({self.source: None})
        (case_row,) = read_csv(self.output_dir / "cases.csv")
        statuses = {organ: case_row[f"{organ}_status"] for organ in ORGANS}
        assert {row["organ"]: row["status"] for row in rows} == statuses
        assert {row["case_status"] for row in rows} == {case_row["status"]}
        return case_row, statuses

    def remove_regions_from_record(self):
        """Make the record one of 0.5.0."""
        stored = json.loads(self.record_path.read_bytes())
        for key in ("regions", "predicted_regions", "warnings"):
            del stored[key]
        self.record_path.write_text(json.dumps(stored))


@pytest.mark.parametrize("is_old_record", [False, True])
@pytest.mark.parametrize("voxel", [(30, 10, 16), (34, 34, 6)], ids=["liver", "gallbladder"])
def test_one_voxel_edit_keeps_all_flags(tmp_path, voxel, is_old_record):
    case = Case(tmp_path, warnings=("The header is wrong.",))
    if is_old_record:
        case.remove_regions_from_record()
    case.labels[voxel] = 0
    row, statuses = case.save_edit(case.labels)
    assert statuses == PREDICTED_STATUSES and row["status"] == "review"
    assert "corrected" in row["reason"] and "The header is wrong." in row["reason"]


@pytest.mark.parametrize(("erased", "status"), [(np.s_[34:36], "ok"), (np.s_[34:40], "not found")])
def test_correcting_flagged_organ_clears_its_flag_and_digest_only(tmp_path, erased, status):
    case = Case(tmp_path)
    before = read_record(case.record_path).regions
    case.labels[erased, 34:40, 6:12] = 0
    row, statuses = case.save_edit(case.labels)
    assert (row["status"], statuses) == ("ok", PREDICTED_STATUSES | {"gallbladder": status})
    assert (row["liver_predicted_dice"], row["gallbladder_predicted_dice"]) == ("0.99", "")
    after = read_record(case.record_path).regions
    assert [organ for organ in ORGANS if after.get(organ) != before[organ]] == ["gallbladder"]
    assert after["liver"].bbox == [30, 10, 16, 56, 36, 34]


@pytest.mark.parametrize("is_reverted_edit", [False, True])
def test_saving_predicted_voxels_is_not_a_correction(tmp_path, is_reverted_edit):
    case = Case(tmp_path)
    if is_reverted_edit:
        assert case.save_edit(case.labels * (case.labels != 3))[0]["status"] == "ok"
    row, statuses = case.save_edit(case.labels)
    assert (row["status"], statuses) == ("review", PREDICTED_STATUSES)
    assert row["reason"] == "Doubtful gallbladder: predicted Dice 0.10 is under the limit of 0.70."
    new_model = ModelInfo(Path("new.pt"), ORGANS, ORGANS, ORGANS, {"weights_sha256": "new"})
    assert not case.open_store(new_model).is_complete(case.source)


@pytest.mark.parametrize(
    ("mapping", "expected"),
    [
        ([0, 1, 5, 3, 4, 2], {"left_kidney": "doubtful", "right_kidney": "doubtful"}),
        ([0, 2, 1, 3, 4, 5], {"spleen": "doubtful", "left_kidney": "doubtful"}),
        ([0, 1, 2, 0, 3, 4], {"gallbladder": "doubtful", "liver": "doubtful", "right_kidney": "not found"}),
    ],
)
@pytest.mark.parametrize("variant", ["exact", "also_edited", "old_record"])
def test_renumbered_organs_are_flagged(tmp_path, mapping, expected, variant):
    case = Case(tmp_path, flagged_id=None)
    if variant == "also_edited":
        edited_planes = case.labels[:, :, 4:21:16]
        edited_planes[np.array(mapping)[edited_planes] != edited_planes] = 0
    if variant == "old_record":
        case.remove_regions_from_record()
    row, statuses = case.save_edit(np.array(mapping)[case.labels])
    assert (row["status"], statuses) == ("review", dict.fromkeys(ORGANS, "ok") | expected)


@pytest.mark.parametrize(
    "transform",
    [lambda mask: mask[::-1, ::-1], lambda mask: mask[:, :, ::-1], lambda mask: np.roll(mask, 1, 0)],
    ids=["lps_for_ras", "slice_order", "shift"],
)
def test_displaced_mask_is_flagged(tmp_path, transform):
    case = Case(tmp_path, flagged_id=None)
    row, statuses = case.save_edit(transform(case.labels))
    assert (row["status"], set(statuses.values())) == ("review", {"doubtful"})
    assert "orientation" in row["reason"]
