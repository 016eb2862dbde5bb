"""The codes of the messages that the checks produce, so that rewording one cannot change its code."""

import errno
from pathlib import Path

import numpy as np
import pytest
import torch

from monai_ext.errors import InputError
from monai_ext.inferers.diagnostics import (
    NO_ABDOMEN_WARNING,
    NO_BODY_WARNING,
    DiceEstimate,
    OrganQualityMetrics,
)
from monai_ext.io.body import build_spacing_error
from monai_ext.io.hounsfield import check_hounsfield
from monai_ext.io.safe_write import OverwriteError
from monai_ext.results.quality_control import assess_case, flag_organ
from monai_ext.results.reason_codes import classify_error, describe_case, get_organ_codes
from monai_ext.results.store import corrections
from monai_ext.results.store.records import UNCHECKED_WARNING, CaseRecord

LIVER = {"organ": "liver", "id": 6, "volume_ml": 1500, "mean_hu": 100, "status": "ok", "reason": ""}


@pytest.mark.parametrize(
    ("changes", "metrics", "expected"),
    [
        ({}, {}, []),
        ({"status": "not found", "volume_ml": None}, {}, ["not_found"]),
        ({"volume_ml": 5, "mean_hu": -500}, {}, ["volume_too_small", "density_too_low"]),
        (
            {"volume_ml": 9000, "mean_hu": 900, "status": "cut off"},
            {},
            ["volume_too_large", "density_too_high", "cut_off"],
        ),
        ({}, {"estimate": DiceEstimate(0.1, 0.8, True)}, ["low_confidence"]),
        ({}, {"estimate": DiceEstimate(0.1, 0.8, False)}, ["low_confidence"]),
        ({}, {"estimate": DiceEstimate(0.1, 0.8, True), "inter_member_dice": 0.1}, ["ensemble_disagrees"]),
        ({"status": "not found", "volume_ml": None}, {"localizer_ml": 1500}, ["missed"]),
        (
            {
                "status": "doubtful",
                "reason": "its predictions differ; it is fragmented; post-processing removed",
            },
            {},
            ["localizer_disagrees", "fragmented", "components_removed"],
        ),
    ],
)
def test_organ_flag_has_code(changes, metrics, expected):
    row = flag_organ(LIVER | changes, OrganQualityMetrics(**metrics))
    assert get_organ_codes(row) == expected


@pytest.mark.parametrize(
    ("changes", "warnings", "expected"),
    [
        ({}, [], []),
        ({"status": "cut off"}, [], []),
        ({}, ["Not found: spleen. Cut off: liver."], ["organ_not_found", "organ_cut_off"]),
        ({"mean_hu": 900}, [], ["organ_doubtful"]),
        ({}, [NO_ABDOMEN_WARNING, NO_BODY_WARNING], ["no_abdomen", "no_body"]),
        (
            {},
            [corrections.CORRECTED_NOTE, corrections.INCONSISTENT_WARNING],
            ["corrected", "implausible_edit"],
        ),
        ({}, [corrections.UNKNOWN_ID_WARNING, UNCHECKED_WARNING], ["implausible_edit", "unchecked"]),
        ({}, ["A warning of a custom inferer."], ["other"]),
    ],
)
def test_case_reason_has_code(changes, warnings, expected):
    qc = assess_case([flag_organ(LIVER | changes)], warnings)
    record = CaseRecord(name="a", source="a.nii", series="", qc=qc, model={}, path_digest="")
    assert describe_case(record, Path("a.nii.gz"))["reason_codes"] == expected


def test_error_has_code():
    with pytest.raises(InputError) as not_ct:
        check_hounsfield(np.arange(8000, dtype=np.int16).reshape(20, 20, 20) % 256, "a.nii")
    errors = {
        "not_ct": not_ct.value,
        "implausible_spacing": build_spacing_error(np.ones(3), "a.nii", "too wide"),
        "output_conflict": OverwriteError(Path("a.nii.gz")),
        "invalid_scan": InputError("damaged/a.nii: contains RGB voxels."),
        "out_of_memory": torch.OutOfMemoryError("CUDA out of memory."),
        "system_error": OSError(errno.ENOSPC, "No space left on device"),
        "internal_error": KeyError("x"),
    }
    assert [classify_error(error, Path("damaged/a.nii")) for error in errors.values()] == list(errors)
