import shutil

import numpy as np
import pytest
import torch
from torch import nn

import tutee
from tutee.report.page import render_page

pytestmark = pytest.mark.real

HOSTILE = '</svg><script>document.title="run"</script><img src="x.png"><h6>&amp;'
LONG, RIGHT_TO_LEFT = "W" * 400, "\u202eمرحبا بالعالم שלום עולם " * 8
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A run in which every name and row is awkward."""
    torch.manual_seed(0)
    teacher = nn.Linear(3, 3, bias=False)
    teacher.weight.data = 8 * torch.eye(3)
    x = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
    y = x.argmax(1)
    y[::10] = (y[::10] + 1) % 3
    awkward = [HOSTILE, LONG, RIGHT_TO_LEFT]
    options = {"steps": 30, "mixtures": 0, "teacher_weight": 0.5, "quiet": True}
    cache = tmp_path_factory.mktemp("cache")
    report = tutee.distill(teacher, nn.Linear(3, 3), data=(x, y), labels=awkward, cache_dir=cache, **options).report
    for rows in (report["disagreements"], report["disputed"]["rows"]):
        for row, text in zip(rows, awkward, strict=False):
            row |= {"text": text, "place": text}
    for model, name in zip(report["models"].values(), awkward, strict=True):
        model["name"] = name
    report["verdict"] += awkward
    report["notes"] = awkward
    return report


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def tab(browser):
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture
def address(report, tmp_path):
    (tmp_path / "report.html").write_text(render_page(report), encoding="utf-8")
    return (tmp_path / "report.html").as_uri()


@pytest.mark.parametrize("width", [360, 1280])
def test_it_fits_the_window_and_chart_text_is_legible(tab, address, width):
    tab.set_viewport_size({"width": width, "height": 800})
    tab.goto(address)
    for summary in tab.locator("summary").all():
        summary.click()
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    boxes = tab.locator("svg text").evaluate_all("all => all.map(e => e.getBoundingClientRect().toJSON())")
    assert min(box["height"] for box in boxes) >= 12
    assert all(box["left"] >= 0 and box["right"] <= width for box in boxes)


def test_it_fetches_nothing_and_keeps_to_its_own_policy(tab, address):
    requests, messages = [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: messages.append(message.text))
    tab.goto(address, wait_until="networkidle")
    assert requests == [address]
    assert messages == []


def test_hostile_text_shows_literally(tab, address):
    tab.goto(address)
    assert tab.locator("script, img, h6").count() == 0
    assert tab.title().startswith("Tutee report")
    for part in ("header", "#models", "#classes", "#disagreements", "#disputed", "#run"):
        assert HOSTILE in tab.inner_text(part)


def test_it_follows_the_colour_scheme(tab, address):
    tab.goto(address)
    reds = {}
    for scheme in ("light", "dark"):
        tab.emulate_media(color_scheme=scheme)
        reds[scheme] = tab.evaluate("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert reds["dark"] < 50 < 200 < reds["light"]


def test_it_keeps_its_style_in_a_notebooks_frame(tab, report):
    tab.set_content(report._repr_html_())
    assert tab.frame_locator("iframe").locator(".panels").first.evaluate("e => getComputedStyle(e).display") == "grid"
