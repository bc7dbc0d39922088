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
    results = dataclasses.replace(results, rows=rows, machine=machine, disturbances=[MARKUP])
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


def enter(page, row, column):
    """Makes the result's first element this row of A times this column of B."""
    size = int(page.input_value("#race-size"))
    for k, (left, right) in enumerate(zip(row, column, strict=True)):
        page.locator("#sequential .a input").nth(k).fill(left)
        page.locator("#sequential .b input").nth(size * k).fill(right)


@pytest.mark.parametrize(
    ("row", "column", "result", "equation"),
    [
        ("0.1 0.2 -0.3", "1 1 1", "0", "0.1×1 + 0.2×1 + (-0.3)×1 = 0"),
        ("1e6 1e-9 -1e6", "1e6 1 1e6", "1e-9", "= 1e-9"),
        ("1/3 1/3 1/3", "1 1 1", "1", "(1/3)×1 + (1/3)×1 + (1/3)×1 = 1"),
        ("1e-400 0 0", "2 1 1", "2e-400", "= 2e-400"),
        ("2/3 0 0", "1 1 1", "0.666667", "≈ 0.66666666666667"),
    ],
)
def test_the_race_computes_with_the_numbers_as_typed(page, row, column, result, equation):
    enter(page, row.split(), column.split())
    step(page, 1)
    assert page.text_content("#sequential .current") == result
    assert page.text_content("#sequential .sum").strip().endswith(equation)
    assert page.locator("#sequential [data-rounded]").count() == ("≈" in equation)


def test_after_back_the_controls_and_the_pictures_agree(page):
    for choice, value in (("#race-size", "2"), ("#race-workers", "7"), ("#grid-block", "4")):
        page.select_option(choice, value)
    page.goto("about:blank")
    page.go_back()
    size, workers, block = map(page.input_value, ("#race-size", "#race-workers", "#grid-block"))
    assert page.inner_text("#parallel .crew") == f"{workers} workers"
    assert page.inner_text("#grid-zoom-note") == f"{block} × {block} threads"
    step(page, 9)
    assert len(matrix(page, "#sequential .c")) == int(size)
    assert_right_product(page)
    assert page.locator(":is(input, select):not([autocomplete=off])").count() == 0


CUT_RESULTS = """() => [...document.querySelectorAll(".matrix.c .cell")].filter((cell) => {
  const [text, box] = [new Range(), cell.getBoundingClientRect()];
  text.selectNodeContents(cell);
  const { width, height } = text.getBoundingClientRect();
  return width > box.width || height > box.height || [...cell.children].some((piece) => piece.offsetHeight > 17);
}).map((cell) => cell.textContent)"""


@pytest.mark.parametrize(("width", "size"), [(320, 6), (375, 3), (375, 6), (700, 6)])
def test_results_are_whole_or_marked_as_rounded(page, width, size):
    page.select_option("#race-size", str(size))
    page.select_option("#race-workers", "16")
    for row, text in enumerate(("1234.5", "-999999")):
        page.locator("#sequential .a input").nth(size * row).fill(text)
    step(page, 3)
    page.set_viewport_size({"width": width, "height": 667})
    page.evaluate("new Promise(requestAnimationFrame)")
    assert page.evaluate(CUT_RESULTS) == []
    exact, shown = matrix(page, "#parallel .a") @ matrix(page, "#parallel .b"), matrix(page, "#parallel .c")
    marks = page.eval_on_selector_all("#parallel .c .cell", "all => all.map(c => 'rounded' in c.dataset)")
    assert marks == (shown != exact).ravel().tolist()
    assert page.is_visible("#race-rounded") == any(marks)
    assert shown == pytest.approx(exact, rel=0.05 if width > 320 else 0.5)


def test_a_phone_shows_both_sides_of_the_largest_race_with_its_buttons(page):
    page.set_viewport_size({"width": 375, "height": 667})
    page.select_option("#race-size", "6")
    step(page, 9)
    page.evaluate("document.querySelector('#race .controls').scrollIntoView()")
    for lane in LANES:
        playwright.expect(page.locator(f"{lane} .board")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("width", [320, 375, 740])
def test_tables_open_on_numbers_and_keep_their_row_names(page, width):
    page.set_viewport_size({"width": width, "height": 667})
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    hidden = """(selector) => [...document.querySelectorAll(".scroller")].filter((scroller) => {
      const [own, box] = [scroller.querySelector(selector), scroller].map((each) => each.getBoundingClientRect());
      return own.left < box.left - 1 || own.right > box.right + 1;
    }).map((scroller) => scroller.closest("section").id)"""
    assert page.evaluate(hidden, "tbody td:not(.words)") == []
    page.evaluate("document.querySelectorAll('.scroller').forEach((each) => (each.scrollLeft = 9999))")
    assert page.evaluate(hidden, "tbody tr > :first-child") == []


def test_a_clicked_block_stays_chosen_until_escape(page):
    page.click("#grid .chip")  # 20 in 8 × 8
    side = page.locator("#grid-whole").bounding_box()["width"]
    near, far = ({"x": share * side, "y": share * side} for share in (0.1, 0.55))
    page.click("#grid-whole", position=near)
    page.hover("#grid-whole", position=far)
    page.hover("#grid-zoom", position=far)
    assert [page.inner_text(f"#grid-{name}") for name in ("block-index", "thread")] == ["(0, 0)", "(4, 4)"]
    page.click("#grid-zoom", position=near)
    page.hover("#grid-zoom", position=far)
    assert page.inner_text("#grid-element") == "(0, 0)"
    page.keyboard.press("Escape")
    page.hover("#grid-whole", position=far)
    assert page.inner_text("#grid-block-index") == "(1, 1)"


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


@pytest.mark.parametrize(
    ("number", "scale", "float32", "int8"),
    [
        ("1e400", "1", "too large", "100%, clipped"),
        ("-1e-400", "1", "100%, too small", "100%, too small"),
        ("1.00000000000000000001", "1", "1e-18%", "1e-18%"),
        ("1e400/1e399", "1", "exact", "exact"),
        ("0.3", "0.1", "0.000004%", "exact"),
        ("2/3", "1/3", "0.000003%", "exact"),
        ("-inf", "1", "exact", "no such value"),
        ("nan", "1", "exact", "no such value"),
    ],
)
def test_errors_are_against_the_number_as_typed(page, number, scale, float32, int8):
    page.fill("#formats-number", number)
    page.fill("#formats-scale", scale)
    first, *_, last = page.locator(".encodings .error").all_inner_texts()
    assert (first, last) == (float32, int8)


def test_names_stay_text(page):
    assert page.locator("#x").count() == 0
    assert MARKUP in page.title()
    for place in (
        ".machine",
        "#disturbed",
        "#ladder .finding",
        "#ladder .desktop",
        "#ladder table",
        "footer",
    ):
        assert MARKUP in page.text_content(place)
    assert '<b id="x">' in page.text_content("#plan .finding")


@pytest.mark.parametrize(("width", "scheme"), [(320, "light"), (375, "dark"), (1440, "light")])
def test_nothing_spills_over_and_the_theme_is_followed(page, width, scheme):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    page.select_option("#race-size", "6")
    step(page, 3)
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
