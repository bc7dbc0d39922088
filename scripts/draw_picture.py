"""Draws the README's picture: the report's race, two steps in, above the ladder as this machine climbs it.

Needs playwright, and Chromium on the PATH or from `playwright install chromium`.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from matloom.cli import main as matloom

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "report.png"

_EXCERPT = """
header > :not(h1, .machine), footer, details, section:not(#race, #ladder), section > p:not(.finding),
#race-status, #race h2, #ladder h2 { display: none; }
body { padding-bottom: 24px; }
header { padding-top: 28px; }
section { padding-top: 4px; }
h1 { font-size: 2.2rem; }
p.finding { max-width: none; font-size: 1rem; }
"""


def draw(folder: Path) -> int:
    results, page = folder / "ladder.json", folder / "page.html"
    status = matloom(["bench", "ladder", "-o", str(results)])
    if status := status or matloom(["report", "--from", str(results), "-o", str(page), "--no-open"]):
        return status
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 1112, "height": 600}, reduced_motion="reduce")
        tab.goto(page.as_uri())
        tab.add_style_tag(content=_EXCERPT)
        for _ in range(2):
            tab.dispatch_event("#race-step", "click")
        tab.screenshot(path=PICTURE, full_page=True)
    print(f"Wrote {PICTURE}")
    return 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(draw(Path(scratch)))
