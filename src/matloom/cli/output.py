"""What the commands share in printing: the `--json` option, tables and progress bars.

rich is imported where it is used, since it takes longer to import than a plan takes to make.
"""

from __future__ import annotations

import codecs
import io
import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress
    from rich.table import Table
    from rich.text import Text

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]

_UNBOUNDED_WIDTH = 1000
_IN_ASCII = str.maketrans(
    {"×": "x", "−": "-", "µ": "u", "·": "*", "²": "^2", "±": "+-", "…": "...", "≤": "<="}
)


def _spell_in_ascii(error: UnicodeError) -> tuple[bytes, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    text = error.object[error.start : error.end]
    return text.translate(_IN_ASCII).encode("ascii", "backslashreplace"), error.end


def tolerate_narrow_encodings() -> None:
    """Spell what the output's encoding lacks in ASCII. Windows redirects output in a code page, such as 1251."""
    codecs.register_error("matloom.ascii", _spell_in_ascii)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not codecs.lookup(stream.encoding).name.startswith("utf"):
            stream.reconfigure(errors="matloom.ascii")


def console() -> Console:
    """Standard output, on which strings stay text. Tables sent to a file or a pipe are not folded."""
    from rich.console import Console

    screen = Console(markup=False, highlight=False, emoji=False)
    if not screen.is_terminal:
        screen.width = _UNBOUNDED_WIDTH
    return screen


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def table(
    title: str, headers: Sequence[str], rows: Iterable[Sequence[str | Text]], *, text_columns: int = 1
) -> Table:
    """A table whose first `text_columns` are aligned left, and the others, numbers, right."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    result = Table(
        title=Text(title, style="bold") if title else None,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        show_header=any(headers),
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for index, header in enumerate(headers):
        result.add_column(Text(header), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        result.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return result


def progress_bar() -> Progress:
    """A bar on stderr that shows on terminals only, and is redrawn by `update(..., refresh=True)`.

    It has no drawing thread, which would take a core from the work that is being timed.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    errors = Console(stderr=True)
    return Progress(
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=errors,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        disable=not errors.is_terminal,
    )
