import re
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

from monai_ext.errors import InputError
from monai_ext.io.masks import write_mask
from monai_ext.io.volume import Volume
from monai_ext.report import write_report
from tests.report.builders import build_liver_rows, build_score_rows, read_table, write_run

SPECIAL_CHARACTERS = "=<b>$x^&_%"


def read_rows_by_key(study, name, key="Variant"):
    return {row[key]: row for row in read_table(study / "report" / f"{name}.csv")}


@pytest.mark.slow
def test_report_command_writes_tables_from_patient_means(tmp_path):
    seeds = [
        {"a": {"liver": 0.9, "spleen": 0.5}, "b": {"liver": 0.8, "spleen": 0.0}},
        {"a": {"liver": 0.9, "spleen": 0.9}, "b": {"liver": 0.8, "spleen": 0.8}},
    ]
    for seed, dice in enumerate(seeds):
        write_run(tmp_path, "unet", build_score_rows(dice), seed=seed)
    write_run(tmp_path, "unet_tsd", build_score_rows(seeds[1]), baseline="unet")
    subprocess.run([sys.executable, "-m", "monai_ext", "report", tmp_path], check=True)

    unet = read_rows_by_key(tmp_path, "overall")["unet"]
    columns = ("Dice", "Dice SD", "Avg HD (mm)", "Patients", "Seeds", "Seed SD", "Missed")
    expected = [0.7, 0.2 / 2**0.5, 3, 2, 2, 0.3 / 2**0.5, 1]
    assert [float(unet[column]) for column in columns] == pytest.approx(expected, abs=1e-5)
    assert read_rows_by_key(tmp_path, "organ_dice")["unet"]["spleen"] == "0.55"
    assert read_rows_by_key(tmp_path, "organ_avg_hausdorff")["unet"]["liver"] == "1.5"
    assert read_rows_by_key(tmp_path, "cost")["unet_tsd"]["Over baseline"] == "17"
    assert read_rows_by_key(tmp_path, "difference_dice")["unet_tsd"]["Difference"] == "0.15"
    latex = (tmp_path / "report/overall.tex").read_text()
    assert r"unet\_tsd & \textbf{0.850 $\pm$ 0.071} & \textbf{1.50 $\pm$ 0.71}" in latex
    markdown = (tmp_path / "report/overall.md").read_text(encoding="utf-8")
    assert "\n| unet_tsd | **0.850 ± 0.071** | **1.50 ± 0.71** |" in markdown
    # All tie on the liver, so none is the best.
    assert "| unet_tsd | 0.850 ± 0.071 | **0.850" in (tmp_path / "report/organ_dice.md").read_text("utf-8")

    page = (tmp_path / "report/index.html").read_text(encoding="utf-8")
    assert "too few test patients" in page and "needs at least 6" in page and "phantoms" not in page
    assert page.count("No overlay: its scan or labels can no longer be read") == 2
    assert re.findall(r'(?:src|href)="([^;"]*)', page) == ["data:image/svg+xml"] * 4


def test_write_report_lists_runs_without_scores(tmp_path):
    write_run(tmp_path, "unet", finished=False)
    write_run(tmp_path, "unet", seed=1)
    (write_run(tmp_path, "unet", build_liver_rows([0.5]), seed=2) / "eval/scores.csv").write_text("case\na\n")
    (write_run(tmp_path, "unet", seed=3) / "job.json").write_text('{"format_ver')
    page = write_report(tmp_path).read_text(encoding="utf-8")

    states = [row["State"] for row in read_rows_by_key(tmp_path, "runs", "Run").values()]
    assert states[:2] == ["unfinished or failed", "trained, not evaluated"]
    assert re.match(r"unreadable: run02.*scores.csv: has no column", states[2])
    assert re.match(r"unreadable: run03.job.json: not valid JSON", states[3])
    assert "4 of 4 runs have no test scores" in page and str(tmp_path) not in page


@pytest.mark.slow
def test_write_report_escapes_names_in_every_format(tmp_path):
    rows = build_score_rows({SPECIAL_CHARACTERS: {SPECIAL_CHARACTERS: 0.5}}, protocol="paper")
    write_run(tmp_path, "[unet]", rows)
    write_run(tmp_path, SPECIAL_CHARACTERS, rows, baseline="[unet]", settings={"loss": SPECIAL_CHARACTERS})
    page = write_report(tmp_path).read_text(encoding="utf-8")

    assert "<b>$" not in page and "=&lt;b&gt;$x^&amp;_%" in page and "Avg HD (voxels)" in page
    assert f"\n'{SPECIAL_CHARACTERS}," in (tmp_path / "report/organ_dice.csv").read_text()
    latex = (tmp_path / "report/organ_dice.tex").read_text()
    assert r"=\textless{}b\textgreater{}\$x\textasciicircum{}\&\_\% & " in latex
    assert "\n{[}unet{]} & " in latex
    assert r"| =\<b\>\$x^\&\_% |" in (tmp_path / "report/organ_dice.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_write_report_overlays_best_median_and_worst_case(tmp_path):
    labels = np.zeros((20, 16, 8), np.uint8)
    labels[4:12, 3:9, 2:6] = 1
    scan = np.where(labels, 90, np.random.default_rng(0).integers(-1000, 200, labels.shape)).astype(np.int16)
    item = {"image": str(tmp_path / "ct.nii"), "label": str(tmp_path / "label.nii")}
    for array, path in zip((scan, labels), item.values(), strict=True):
        nib.save(nib.Nifti1Image(array, np.diag([2, 2, 3, 1])), path)
    items = [{"name": f"p{n}", **item} for n in range(5)]
    run = write_run(tmp_path, "unet", build_liver_rows([0.7, 0.9, 0.2, 0.8, 0.6]), items=items)
    for case in ("p0", "p1"):
        write_mask(Volume(labels, np.diag([2, 2, 3, 1])), run / f"eval/masks/{case}.nii.gz", ["liver"])
    page = write_report(tmp_path).read_text(encoding="utf-8")

    overlays = re.findall(r'alt="(\w+) case of unet, seed 0: (\w+)[^"]*" src="data:image/jpeg', page)
    assert overlays == [("Best", "p1"), ("Median", "p0")]
    assert "Worst case of unet, seed 0: p2, mean Dice 0.200. No overlay: its mask" in page


def test_write_report_rejects_directory_without_runs(tmp_path):
    with pytest.raises(InputError, match="no run directories"):
        write_report(tmp_path)
    assert not any(tmp_path.iterdir())
