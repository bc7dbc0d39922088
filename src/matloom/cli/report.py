"""`matloom report`: one HTML page, with this machine's own numbers."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from matloom.bench.results import Results

_SHORT_SUITES = ("limits", "ladder", "matmul", "linear")


def report(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path(
        "matloom-report.html"
    ),
    sources: Annotated[
        list[Path] | None,
        typer.Option("--from", metavar="RESULTS.json", help="Read what `matloom bench -o` saved. Repeats."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Add a plan for this model, named as for `matloom plan`."),
    ] = None,
    show: Annotated[bool, typer.Option("--open/--no-open", help="Open the page in a browser.")] = True,
) -> None:
    """Write a self-contained page that shows why parallel hardware wins.

    Without --from, it first runs a benchmark of about a minute.

    Example: matloom report -o page.html --model llama-3-8b
    """
    from matloom.bench import storage
    from matloom.files import is_among
    from matloom.formats.checkpoint import model_files
    from matloom.report.page import render
    from matloom.report.plan import plan_findings
    from matloom.report.sources import load_together

    storage.check_writable(output)
    if is_among(output, sources or ()):
        raise ValueError(f"{output} is one of the results files; give the page another name")
    if model is not None and is_among(output, model_files(model)):
        raise ValueError(f"{output} is one of the model's files; give the page another name")
    plan = None if model is None else plan_findings(model)
    results = load_together(sources) if sources else _short_benchmark()
    storage.write_text(output, render(results, sources=[path.name for path in sources or ()], plan=plan))
    typer.echo(f"Wrote {typer.format_filename(output)}")
    if show and _has_desktop():
        import webbrowser

        webbrowser.open(output.resolve().as_uri())


def _short_benchmark() -> "Results":
    import matloom
    from matloom.bench.cases import Options
    from matloom.bench.harness import Run
    from matloom.cli.bench import INTERRUPTED, measure

    threads = matloom.get_threads()
    run = Run(_SHORT_SUITES, Options(threads=(threads,), all_threads=threads, quick=True, libraries=()))
    if not measure(run, show_tables=False):
        raise typer.Exit(INTERRUPTED)
    return run.results


def _has_desktop() -> bool:
    """Whether somebody is at a screen. Elsewhere a browser that lives in the terminal would take it over."""
    graphical = sys.platform in ("darwin", "win32") or os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")
    return bool(os.getenv("BROWSER") or (graphical and sys.stdout.isatty()))
