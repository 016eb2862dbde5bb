import numpy as np
import pytest

from monai_ext.errors import InputError
from monai_ext.report import tables
from monai_ext.report.analysis import apply_holm_correction, compare_variants, read_study_results
from tests.report.builders import build_liver_rows, build_score_rows, write_run


def test_selection_uses_mean_validation_dice_only(tmp_path):
    for weight, seed, val, test in [
        (0.5, 0, 0.9, 0.99),
        (0.5, 1, 0.5, 0.99),
        (1, 0, 0.8, 0.1),
        (1.0, 1, 0.8, 0.3),
    ]:
        write_run(
            tmp_path,
            "tsd",
            build_liver_rows([test]),
            seed=seed,
            val=val,
            settings={"boundary_weight": weight},
        )
    study = read_study_results(tmp_path)

    assert [arm.compute_patient_means("dice") for arm in study.arms] == [pytest.approx({"p0": 0.2})]
    assert [
        (r["Settings"], str(r["Validation Dice"]), r["Chosen"])
        for r in tables.build_validation_table(study).rows
    ] == [
        ("boundary_weight=0.5", "0.700 ± 0.283", "no"),
        ("boundary_weight=1", "0.800 ± 0.000", "yes"),
    ]


@pytest.mark.parametrize(
    ("vals", "message"), [((0.5, 0.6), "chosen settings"), ((None, None), "no validation Dice")]
)
def test_selection_excludes_variant_without_selected_test_scores(tmp_path, vals, message):
    write_run(tmp_path, "tsd", build_liver_rows([0.9]), val=vals[0], settings={"rate": 0.01})
    write_run(tmp_path, "tsd", val=vals[1], settings={"rate": 0.001})
    study = read_study_results(tmp_path)
    assert not study.arms and message in study.list_warnings()[-1]


def test_patient_with_two_scans_counts_once(tmp_path):
    items = [{"image": f"p{n}.nii.gz", "patient": patient} for n, patient in enumerate("aab")]
    write_run(tmp_path, "unet", build_liver_rows([0.2, 0.4, 0.9]), items=items)
    assert read_study_results(tmp_path).arms[0].compute_patient_means("dice") == pytest.approx(
        {"a": 0.3, "b": 0.9}
    )


def test_list_warnings_reports_unequal_cases_and_missing_baseline(tmp_path):
    write_run(tmp_path, "tsol", build_liver_rows([0.5, 0.6]), baseline="unet")
    write_run(tmp_path, "attunet", build_liver_rows([0.5]))
    missing, unequal = read_study_results(tmp_path).list_warnings()
    assert "its baseline, unet, has no test scores" in missing and "same cases" in unequal


def test_selection_is_independent_per_fold(tmp_path):
    # Over both folds, weight 1 would win; but fold 1 validates on the patient that fold 0 tests.
    for fold, weight, val, test in [(0, 1, 0.5, 0.9), (0, 2, 0.6, 0.2), (1, 1, 0.9, 0.4), (1, 2, 0.1, 0.8)]:
        rows = build_score_rows({f"p{fold}": {"liver": test}})
        write_run(tmp_path, "tsd", rows, fold=fold, val=val, settings={"boundary_weight": weight})
    study = read_study_results(tmp_path)
    assert study.arms[0].compute_patient_means("dice") == {"p0": 0.2, "p1": 0.4} and not study.list_warnings()
    assert [row["Chosen"] for row in tables.build_validation_table(study).rows] == ["no", "yes", "yes", "no"]
    (overall,) = tables.build_overall_table(study).rows
    assert (str(overall["Patients"]), str(overall["Seeds"]), overall["Seed SD"]) == ("2", "1", None)


def test_read_study_results_excludes_scores_of_training_cases(tmp_path):
    write_run(tmp_path, "unet", build_liver_rows([0.9]), items=[{"image": "p0.nii.gz", "split": "training"}])
    study = read_study_results(tmp_path)
    assert not study.arms and "not its test cases" in study.runs[0].state


def test_read_study_results_rejects_mixed_protocols(tmp_path):
    write_run(tmp_path, "unet", build_liver_rows([0.5]))
    write_run(tmp_path, "tsd", build_liver_rows([0.5], "paper"))
    with pytest.raises(InputError, match="different protocols"):
        read_study_results(tmp_path)


def compare_gains(directory, *gains, seeds=1):
    base = np.linspace(0.4, 0.6, len(gains[0]))
    for seed in range(seeds):
        write_run(directory, "unet", build_liver_rows(base), seed=seed)
        for index, gain in enumerate(gains):
            write_run(directory, f"v{index}", build_liver_rows(base + gain)[::-1], baseline="unet", seed=seed)
    return compare_variants(read_study_results(directory), "dice")


def test_compare_variants_matches_students_sleep_data(tmp_path):
    # Cushny and Peebles: mean 1.58, 95% CI 0.7001 to 2.4599. Nine differences are positive and one is zero.
    (result,) = compare_gains(tmp_path, np.array([1.2, 2.4, 1.3, 1.3, 0, 1.0, 1.8, 0.8, 4.6, 1.4]) / 100)
    assert result.interval == pytest.approx((0.007001, 0.024599), abs=1e-6)
    assert (result.p, result.verdict) == (pytest.approx(2 / 2**9), "higher")


def test_compare_variants_does_not_count_seeds_as_patients(tmp_path):
    (result,) = compare_gains(tmp_path, [0.1, 0.11, 0.12], seeds=5)
    assert (len(result.differences), result.p, result.verdict) == (3, 0.25, "too few patients to tell")


@pytest.mark.parametrize(("variants", "verdict"), [(1, "lower"), (2, "too few patients to tell")])
def test_compare_variants_needs_more_patients_for_more_tests(tmp_path, variants, verdict):
    results = compare_gains(tmp_path, *[-np.arange(1, 7) / 100] * variants)
    assert [(r.p_holm, r.verdict) for r in results] == [(variants / 32, verdict)] * variants


def test_compare_variants_identical_scores(tmp_path):
    (result,) = compare_gains(tmp_path, np.zeros(8))
    assert (result.p, result.interval, result.verdict) == (1, (0, 0), "no clear difference")


def test_compare_variants_reports_mean_and_rank_disagreement(tmp_path):
    (result,) = compare_gains(tmp_path, [-0.4, *np.arange(1, 20) / 1000])
    assert result.verdict == "mostly higher, but not on average"


def test_compare_variants_pairs_only_shared_cases_and_organs(tmp_path):
    write_run(tmp_path, "unet", build_score_rows({"a": {"liver": 0.5}, "b": {"liver": 0.1}}))
    write_run(tmp_path, "tsd", build_score_rows({"a": {"liver": 0.6, "aorta": 1.0}}), baseline="unet")
    (result,) = compare_variants(read_study_results(tmp_path), "dice")
    assert (result.differences.tolist(), result.interval) == ([0.1], None)


def test_holm_correction_matches_known_values():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx(
        [0.04, 0.09, 0.09, 0.025, 0.9]
    )


def test_chained_baselines_form_one_family(tmp_path):
    for variant, baseline, dice in [("unet", None, 0.5), ("a", "unet", 0.6), ("b", "a", 0.7)]:
        write_run(tmp_path, variant, build_liver_rows([dice]), baseline=baseline)
    rows = tables.build_overall_table(read_study_results(tmp_path)).rows
    assert [row["Variant"] for row in rows if row["Dice"].bold] == ["b"]
