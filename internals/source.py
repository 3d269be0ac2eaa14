"""Where a library's source lies."""

import os
import re
from pathlib import Path
from typing import Any


def folder_of(module: Any) -> str:
    return os.path.dirname(module.__file__) + os.sep


def mentions(file: Path, *names: str) -> bool:
    """For names that exist only on a GPU, or in a module that is slow to import."""
    source = file.read_text("utf-8")
    return all(re.search(rf"{name}\b(?<=\W{name})", source) for name in names)
