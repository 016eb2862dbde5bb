"""Reviews in headless Chromium, by keyboard and mouse."""

import shutil
import signal

import pytest
from PIL import Image

from monai_ext.io.masks import get_organ_color
from monai_ext.io.tables import read_csv
from monai_ext.results import measure_files
from monai_ext.results.store.decisions import read_history
from tests.review.conftest import MARKUP_NAME

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(shutil.which("chromium") is None, reason="needs Chromium")]

TIMEOUT_MS = 60_000
COUNT_PIXELS_SCRIPT = """(canvas, rgb) => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const expected = rgb[0] + 256 * rgb[1] + 65536 * rgb[2];
  return new Uint32Array(data.buffer).filter((pixel) => (pixel & 0xffffff) === expected).length;
}"""


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        arguments = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)


@pytest.fixture
def open_tab(browser):
    errors = []
    with browser.new_context() as context:
        context.set_default_timeout(TIMEOUT_MS)
        context.on("weberror", lambda error: errors.append(error.error))

        def open_url(url):
            page = context.new_page()
            page.goto(url)
            return press_keys(page)

        yield open_url
    assert errors == []


def press_keys(page, *keys):
    """Press each key once the page is idle, and wait until it is idle again."""
    page.wait_for_selector("body[aria-busy=false]")
    for key in keys:
        page.keyboard.press(key)
        page.wait_for_selector("body[aria-busy=false]")
    return page


def get_selection(page):
    return page.inner_text("#name"), page.inner_text("#organs [aria-current=true] .name")


def get_organ_states(page):
    return dict(
        zip(*(page.locator(f"#organs .{part}").all_inner_texts() for part in ("name", "state")), strict=True)
    )


def count_pixels(page, plane, rgb):
    return page.locator(f"#{plane}").evaluate(COUNT_PIXELS_SCRIPT, list(rgb))


def wait_for_slice(page, label):
    page.wait_for_selector(f"canvas[aria-label='{label}']")


def test_review_from_first_case_to_final_tables(cohort, open_tab):
    cohort.start_server()
    page = open_tab(cohort.url)
    assert get_selection(page) == ("worst", "gallbladder")
    assert "0.42" in page.inner_text("#organs [aria-current=true]")
    assert page.inner_text("#reason") == "it is fragmented"
    press_keys(page, "c").keyboard.type("=a rare, <b>shape</b>")
    assert get_selection(press_keys(page, "Enter", "r")) == ("worst", "liver")
    assert get_selection(press_keys(page, "a")) == ("mild", "spleen")
    assert get_selection(press_keys(page, "Shift+R")) == (MARKUP_NAME, "whole case")

    page.reload()
    assert get_selection(press_keys(page))[0] == MARKUP_NAME
    assert get_selection(press_keys(page, "u")) == ("mild", "whole case")
    assert get_organ_states(page)["spleen"] == "doubtful"
    assert get_selection(press_keys(page, "ArrowRight", "a"))[0] == MARKUP_NAME

    cohort.stop_server(signal.SIGKILL)
    assert "does not respond" in press_keys(page, "a").inner_text("#error")
    cohort.start_server()
    page = open_tab(cohort.url)
    assert get_selection(page) == (MARKUP_NAME, "whole case")
    assert page.inner_text("#progress") == "2 of 3 decided\n0 flagged left"
    assert "Every case is decided" in press_keys(page, "a").inner_text("#message")
    assert "It is truncated." in press_keys(page, "n").inner_text("#error")
    assert "<b>shape</b>" in press_keys(page, "n", "ArrowRight").inner_text("#reason")
    assert page.locator("body img, body b").count() == 0
    assert cohort.stop_server(signal.SIGINT) == 0

    assert {name: (row["status"], row["decision"]) for name, row in cohort.read_cases().items()} == {
        "worst": ("partly rejected", "partly rejected"),
        "mild": ("ok", "accepted"),
        MARKUP_NAME: ("ok", "accepted"),
        "broken": ("failed", ""),
    }
    measured = measure_files(cohort.scans, cohort.results, cohort.directory / "organs.csv").rows
    for rows in (read_csv(cohort.results / "volumes.csv"), measured):
        assert [
            (row["case"], row["organ"], row["status"], row["comment"])
            for row in rows
            if row["status"] != "ok"
        ] == [("worst", "gallbladder", "rejected", "=a rare, <b>shape</b>")]
    page.goto((cohort.results / "review.html").as_uri())
    assert page.inner_text("#counts") == "Cases: 4. 1 failed, 0 review, 2 ok, 1 partly rejected."


def test_viewer_scrolls_zooms_and_changes_window(cohort, open_tab):
    cohort.start_server()
    page, color = open_tab(cohort.url), get_organ_color("gallbladder")
    for label in ("axial 9/40", "coronal 39/48", "sagittal 37/60"):
        wait_for_slice(page, label)
        assert count_pixels(page, label.split()[0], color) > 0
    assert count_pixels(press_keys(page, "o"), "axial", color) == 0
    # The gallbladder's 20 HU is 115 of 255 in the window from -160 to 240, and 26 in that from 5 to 155.
    area = count_pixels(page, "axial", [115] * 3)
    assert area > 0 and count_pixels(press_keys(page, "w"), "axial", [26] * 3) == pytest.approx(area, rel=0.2)
    assert count_pixels(press_keys(page, "+", "+"), "axial", [26] * 3) == pytest.approx(
        area * 1.25**4, rel=0.2
    )
    wait_for_slice(press_keys(page, "o", "Shift+ArrowUp", "ArrowDown"), "axial 18/40")
    assert count_pixels(page, "axial", color) == 0
    wait_for_slice(press_keys(page, "2", "Shift+ArrowUp", "Shift+ArrowUp"), "coronal 48/48")
    page.hover("#sagittal")
    page.mouse.wheel(0, 100)
    wait_for_slice(page, "sagittal 36/60")
    wait_for_slice(press_keys(page, "f", "-", "-"), "axial 9/40")
    box = page.locator("#axial").bounding_box()
    page.mouse.click(box["x"] + 2, box["y"] + box["height"] / 2)
    wait_for_slice(page, "sagittal 60/60")


def test_preview_is_shown_and_decisions_are_ignored_while_case_loads(cohort, open_tab):
    (cohort.results / "previews").mkdir()
    Image.new("RGB", (7, 5)).save(cohort.results / "previews/mild.png")
    cohort.start_server()
    page, delayed_routes = open_tab(cohort.url), []
    page.route("**/cases/*", lambda route: delayed_routes.append(route))
    with page.expect_response("**/preview") as preview:
        page.keyboard.press("n")
    assert preview.value.headers["content-type"] == "image/png"
    page.keyboard.press("Shift+A")
    for route in delayed_routes:
        route.continue_()
    page.unroute_all(behavior="ignoreErrors")
    assert get_selection(press_keys(page)) == ("mild", "spleen")
    assert not (cohort.results / "decisions").exists()


def test_two_tabs_keep_each_others_decisions(cohort, open_tab):
    cohort.start_server()
    first, second = open_tab(cohort.url), open_tab(cohort.url)
    press_keys(first, "r")
    assert get_selection(press_keys(second, "ArrowRight", "a")) == ("mild", "spleen")
    assert [entry["decision"] for entry in read_history(cohort.results, "worst")] == ["rejected", "accepted"]
    states = get_organ_states(press_keys(first, "u"))
    assert (states["gallbladder"], states["liver"]) == ("doubtful", "accepted")
    assert get_organ_states(press_keys(first, "ArrowRight", "x"))["liver"] == "doubtful"


def test_mask_edit_lapses_decision_and_reloads_case(cohort, open_tab):
    cohort.start_server()
    page = press_keys(open_tab(cohort.url), "a")
    cohort.erase_voxel("worst", "gallbladder")
    assert "changed on disk" in press_keys(page, "a").inner_text("#error")
    states = get_organ_states(page)
    assert (states["gallbladder"], states["liver"]) == ("lapsed", "doubtful")
    assert get_selection(press_keys(page, "a")) == ("worst", "gallbladder")
    assert get_selection(press_keys(page, "a")) == ("mild", "spleen")
