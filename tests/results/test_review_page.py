"""review.html, opened from disk in headless Chromium."""

import html
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from monai_ext.results.quality_control import FAILURE_PRIORITY, QCResult, assess_case
from monai_ext.results.store.cohort import write_review_page
from monai_ext.results.store.records import CaseRecord

pytestmark = [pytest.mark.slow, pytest.mark.skipif(shutil.which("chromium") is None, reason="needs Chromium")]

MARKUP_NAME = "<img src=x onerror=document.title=1> #1 é%20"
MARKUP_REASON = "</script><b>$data is empty."
BLANK_FIELDS = {"series": "", "model": {}, "path_digest": ""}
# Simulates user input, and records the case getNames displayed after node step.
INTERACTION_SCRIPT = """<script>
const observed = {};
const getNames = () => [...document.querySelectorAll("article .name")].map((node) => node.textContent);
function setControl(id, value) {
  document.getElementById(id).value = value;
  document.getElementById(id).dispatchEvent(new Event("input", { bubbles: true }));
  return getNames();
}
observed.first = getNames();
observed.reason = document.querySelector(".reason").textContent;
observed.counts = document.getElementById("counts").textContent;
document.getElementById("next").click();
observed.second = getNames();
observed.largest = setControl("sort", "largest 1");
observed.outliers = setControl("status", "outlier");
observed.failed = setControl("status", "failed");
setControl("status", "");
observed.spleens = setControl("organ", "0");
setControl("organ", "");
const canvas = document.querySelectorAll("canvas")[1], box = canvas.getBoundingClientRect();
canvas.dispatchEvent(new MouseEvent("click", { clientX: box.right - 5, clientY: box.top + 20 }));
observed.clicked = getNames();
observed.found = setControl("find", "ONERROR");
observed.markup = document.querySelectorAll("main b, img[onerror]").length;
const picture = document.querySelector("article img");
picture.loading = "eager";
picture.decode().then(() => (observed.pictureWidth = picture.naturalWidth)).finally(() => {
  document.body.appendChild(document.createElement("output")).textContent = JSON.stringify(observed);
});
</script>"""


def make_record(name, liver_ml, spleen="ok"):
    organs = [
        {"organ": "spleen", "volume_ml": 200.0, "status": spleen, "reason": "the prediction is fragmented"},
        {"organ": "liver", "volume_ml": liver_ml, "status": "ok"},
    ]
    qc, files = assess_case(organs, []), {f"previews/{name}.png": ""}
    return CaseRecord(
        name=name, source=f"{name}.nii", qc=qc, organs=organs, file_digests=files, **BLANK_FIELDS
    )


def test_review_page_sorts_and_filters_2000_cases(tmp_path):
    cases = [make_record(f"case{n}", ml) for n, ml in enumerate(np.linspace(1200, 1900, 1995).tolist())]
    cases += [make_record("huge", 9000.0), make_record("tiny", 200.0), make_record("cut", 1500.0, "cut off")]
    cases += [make_record(MARKUP_NAME, 1500.0, "doubtful")]
    failure = QCResult("failed", MARKUP_REASON, FAILURE_PRIORITY)
    cases += [CaseRecord(name="zero", source="zero.nii", qc=failure, **BLANK_FIELDS)]
    (tmp_path / "previews").mkdir()
    Image.new("RGB", (7, 5)).save(tmp_path / f"previews/{MARKUP_NAME}.png")
    page = tmp_path / "review.html"
    write_review_page(page, cases, ["spleen", "liver"])
    assert not re.search(r"https?:|//\w+\.\w+/", page.read_text(encoding="utf-8"))

    page.write_text(page.read_text(encoding="utf-8").replace("</body>", INTERACTION_SCRIPT), encoding="utf-8")
    options = ["--headless", "--no-sandbox", "--disable-background-networking", "--virtual-time-budget=9000"]
    options += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    process = subprocess.run(
        ["chromium", *options, "--dump-dom", page.as_uri()],
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    observed = json.loads(html.unescape(re.search("<output>(.*)</output>", process.stdout)[1]))
    assert observed["counts"] == "Cases: 2000. 1 failed, 1 review, 1998 ok."
    assert observed["first"][:7] == ["zero", MARKUP_NAME, "huge", "tiny", "case0", "case1", "case2"]
    assert (len(observed["first"]), observed["second"][0]) == (25, "case21")
    assert observed["largest"][:2] == ["huge", "case1994"]
    assert (observed["outliers"], observed["failed"], observed["clicked"]) == (
        ["huge", "tiny"],
        ["zero"],
        ["huge"],
    )
    assert set(observed["spleens"]) == {"cut", MARKUP_NAME} and observed["found"] == [MARKUP_NAME]
    assert (observed["reason"], observed["markup"], observed["pictureWidth"]) == (MARKUP_REASON, 0, 7)
