"""What the commands share for showing things. Results go to standard output, everything else to standard error."""

import json
import sys
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any


class BadInput(Exception):
    """Ends a command with this one line and exit status 2."""


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Left-aligned columns. None is shown as a dash."""
    lines = [["-" if cell is None else str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip_longest(*lines, fillvalue="")]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def show(as_json: bool, data: object, text: str) -> None:
    """A command's result, in the form that was asked for."""
    encoding = sys.stdout.encoding or "utf-8"  # a Windows pipe cannot take every character of a file's name
    shown = json.dumps(data, indent=1) if as_json else text
    print(shown.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def progress(title: str, items: Iterable[Any] | None = None, total: int | None = None) -> Any:
    """A tqdm bar: iterate over it, or use it in a `with` and call `update`. A log file gets a line now and then."""
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else 10
    layout = "{desc} {n_fmt}/{total_fmt} |{bar:20}| {elapsed}{postfix}"
    return tqdm(items, title, total, leave=False, mininterval=interval, miniters=0, bar_format=layout)
