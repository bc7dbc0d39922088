"""The page in headless Chromium. Every test also fails on a console error or a network request."""

import dataclasses
import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from support.results import made_up_results

from matloom.bench.storage import write_text
from matloom.report.page import render
from matloom.report.plan import plan_findings

playwright = pytest.importorskip("playwright.sync_api")

MARKUP = '</script><b id="x">&amp;'
LANES = ("#sequential", "#parallel")


@pytest.fixture(scope="module")
def page_path(tmp_path_factory):
    """A page with every section, in which markup stands in each kind of name."""
    folder, results = tmp_path_factory.mktemp("report"), made_up_results()
    rows = [dataclasses.replace(results.rows[0], label=MARKUP), *results.rows[1:]]
    machine = dataclasses.replace(results.machine, cpu=f"</title>{MARKUP}", gpus=[MARKUP])
    config = {
        "model_type": "gpt2",
        "n_layer": 2,
        "n_embd": 64,
        "n_head": 2,
        "n_positions": 1024,
        "vocab_size": 99,
    }
    (model := folder / '<b id="x">').mkdir()
    (model / "config.json").write_text(json.dumps(config))
    results = dataclasses.replace(results, rows=rows, machine=machine)
    write_text(folder / "page.html", render(results, sources=[MARKUP], plan=plan_findings(str(model))))
    return folder / "page.html"


@pytest.fixture(scope="module")
def tab():
    with playwright.sync_playwright() as driver:
        try:
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        except playwright.Error:
            pytest.skip("needs Chromium")
        tab, trouble = browser.new_page(), []
        tab.on("console", lambda message: trouble.append(message.text))
        tab.on("pageerror", lambda error: trouble.append(str(error)))
        tab.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))
        yield tab, trouble
        browser.close()


@pytest.fixture
def page(tab, page_path):
    page, trouble = tab
    trouble.clear()
    page.set_viewport_size({"width": 1440, "height": 900})
    page.emulate_media(color_scheme="light", reduced_motion="reduce")
    page.goto(page_path.as_uri())
    yield page
    assert trouble == []


def matrix(page, selector):
    cells = page.eval_on_selector_all(
        f"{selector} .cell", "cells => cells.map(c => c.value ?? c.textContent)"
    )
    return np.array(cells, float).reshape(2 * [round(len(cells) ** 0.5)])


def counters(page):
    return [text.removeprefix("Elements computed: ") for text in page.locator(".computed").all_inner_texts()]


def step(page, count):
    page.focus("#race-step")
    for _ in range(count):
        page.keyboard.press("Enter")


def assert_right_product(page):
    for lane in LANES:
        assert matrix(page, f"{lane} .c") == pytest.approx(
            matrix(page, f"{lane} .a") @ matrix(page, f"{lane} .b")
        )


def test_the_race_ends_after_9_steps_and_after_3_with_the_right_product(page):
    assert page.locator(".computed").all_inner_texts() == ["Elements computed: 0 / 9"] * 2
    for count in range(1, 11):
        step(page, 1)
        assert counters(page) == [f"{min(count, 9)} / 9", f"{min(4 * count, 9)} / 9"]
    assert page.locator(".steps strong").all_inner_texts() == ["9", "3"]
    assert_right_product(page)
    page.click("#race-reset")
    assert counters(page) == ["0 / 9"] * 2


def test_a_step_lights_the_row_and_column_and_shows_the_sum(page):
    step(page, 2)
    lit = page.eval_on_selector_all("#sequential .lit", "cells => cells.map(cell => cell.value)")
    assert lit == ["8", "5", "2", "1", "2", "3"]
    assert page.text_content("#sequential .sum").strip() == "1×8 + 2×5 + 3×2 = 24"
    colours = page.eval_on_selector_all(
        "#parallel .current", "all => all.map(c => getComputedStyle(c).background)"
    )
    assert len(set(colours)) == 4


def test_play_runs_until_it_is_paused(page):
    # The page's own timer, fired by hand.
    page.evaluate(
        "() => { setInterval = (f) => ((window.tick = f), 1); clearInterval = () => (window.tick = null); }"
    )
    page.click("#race-play")
    page.evaluate("tick()")
    assert (counters(page)[0], page.inner_text("#race-play")) == ("2 / 9", "Pause")
    page.click("#race-play")
    assert page.evaluate("window.tick") is None
    page.click("#race-play")
    page.evaluate("() => { while (window.tick) tick(); }")
    assert (counters(page)[0], page.inner_text("#race-play")) == ("9 / 9", "Play")


def test_size_workers_and_entries_can_be_changed(page):
    page.select_option("#race-size", "4")
    page.select_option("#race-workers", "7")
    page.locator("#parallel .a input").nth(5).fill("-2.5")
    page.locator("#sequential .b input").nth(15).fill("1e2")
    step(page, 16)
    assert page.locator(".steps strong").all_inner_texts() == ["16", "3"]
    assert matrix(page, "#sequential .a")[1, 1] == -2.5 and matrix(page, "#parallel .b")[3, 3] == 100
    assert_right_product(page)


def test_entries_that_are_not_numbers_are_marked_in_place(page):
    entry = page.locator("#sequential .a input").nth(1)
    for text in ("seven", "", "1,5", "0x10", "1e999", "1/0"):
        entry.fill(text)
        step(page, 1)
        assert entry.get_attribute("aria-invalid") == "true" and entry.input_value() == text
        assert "A, row 1, column 2" in page.inner_text("#race-status") and counters(page)[0] == "0 / 9"
    entry.fill(" −3 ")
    step(page, 1)
    assert page.inner_text("#sequential .current") == "0"


def test_the_grid_counts_threads_and_finds_an_elements_block(page):
    def read(*names):
        return [page.inner_text(f"#grid-{name}") for name in names]

    assert read("total", "blocks", "idle") == ["1,048,576", "4,096", "0"]
    page.fill("#grid-size", "20")
    page.select_option("#grid-block", "8")
    assert read("total", "idle") == ["576", "176 (31%)"]
    unit = page.locator("#grid-whole").bounding_box()["width"] / 24
    page.hover("#grid-whole", position={"x": 19.5 * unit, "y": 10.5 * unit})
    assert read("element", "block-index", "thread") == ["(10, 19)", "(1, 2)", "(2, 3)"]
    page.press("#grid-zoom", "ArrowRight")
    assert read("element", "thread") == ["none: idle", "(2, 4)"]
    page.fill("#grid-size", "-4")
    assert page.get_attribute("#grid-size", "aria-invalid") == "true"


TYPE_EACH = """texts => JSON.stringify(JSON.parse(texts).map((text) => {
  const input = document.getElementById("formats-number");
  input.value = text;
  input.dispatchEvent(new Event("input"));
  const rows = [...document.querySelectorAll(".encodings tbody tr")];
  const read = (row) => [row.dataset.format, [1, 2].map((i) => row.cells[i].textContent)];
  return Object.fromEntries(rows.map(read));
}))"""


def test_the_format_widget_agrees_with_ml_dtypes(page):
    generator = np.random.default_rng(0)
    edges = [0, -0.0, np.inf, -np.inf, 448, 464, 465, 57344, 61440, 65519, 65520, 3.4e38, 2.5, -128.5, 127.5]
    ties = [2.0**-power * factor for power in (7, 10, 17, 25, 134, 148) for factor in (1, 1.5, 3)]
    ties += [1 + odd * 2.0**-power for power in (3, 4, 8, 11) for odd in (1, 3)]
    exponents = np.concatenate([generator.uniform(-150, 125, 100), generator.uniform(-26, 17, 200)])
    values = np.array([*edges, *ties, *generator.normal(size=300) * 2**exponents], np.float32)
    shown = json.loads(page.evaluate(TYPE_EACH, json.dumps([repr(float(value)) for value in values])))

    bits = values.view(np.uint32)
    tf32 = ((bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000).view(np.float32)
    floats = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
    with np.errstate(all="ignore"):
        expected = {name: values.astype(getattr(ml_dtypes, name, name)) for name in floats}
    expected |= {"tf32": tf32, "int8": np.rint(values).clip(-128, 127).astype(np.int8)}
    for name, stored in expected.items():
        codes = [f"{code:0{8 * stored.itemsize}b}" for code in stored.view(f"u{stored.itemsize}")]
        assert [each[name][0] for each in shown] == [
            code[: 19 if name == "tf32" else 32] for code in codes
        ], name
        np.testing.assert_array_equal([float(each[name][1]) for each in shown], stored.astype(float), name)


def test_the_format_widget_shows_errors_and_marks_what_is_no_number(page):
    page.fill("#formats-number", "500")
    page.fill("#formats-scale", "8")
    errors = page.locator(".encodings .error").all_inner_texts()
    assert errors == ["exact"] * 4 + ["too large", "2.4%", "0.8%"]
    page.fill("#formats-number", "constructor")
    assert page.get_attribute("#formats-number", "aria-invalid") == "true"


def test_names_stay_text(page):
    assert page.locator("#x").count() == 0
    assert MARKUP in page.title()
    for place in (".machine", "#ladder .finding", "#ladder .desktop", "#ladder table", "footer"):
        assert MARKUP in page.text_content(place)
    assert '<b id="x">' in page.text_content("#plan .finding")


@pytest.mark.parametrize(("width", "scheme"), [(375, "dark"), (1440, "light")])
def test_nothing_spills_over_and_the_theme_is_followed(page, width, scheme):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    page.select_option("#race-size", "6")
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    spilling = """() => [...document.querySelectorAll(".card text, .card .cell, .card td")].filter((node) => {
      const [own, card] = [node, node.closest(".card")].map((each) => each.getBoundingClientRect());
      return own.width && (own.left < card.left || own.right > card.right);
    }).map((node) => node.textContent)"""
    assert page.evaluate(spilling) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    red = page.evaluate("Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/))")
    assert (red < 128) == (scheme == "dark")


@pytest.mark.parametrize(("motion", "animation"), [("reduce", "none"), ("no-preference", "appear")])
def test_reduced_motion_is_respected(page, motion, animation):
    page.emulate_media(reduced_motion=motion)
    step(page, 1)
    assert page.evaluate("getComputedStyle(document.querySelector('.term')).animationName") == animation
