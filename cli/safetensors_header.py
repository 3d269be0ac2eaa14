"""The header of a .safetensors file. The library would map the whole file, which a small machine may refuse."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from ..display import BadInput

LONGEST_HEADER = 100_000_000  # the library's limit

_OTHER_FILES = {
    b"version https://git-lfs": "a git-lfs pointer, not the file itself: download it again",
    b"<": "a web page, not a checkpoint: download it again",
    b"GGUF": "a GGUF file, not safetensors",
    b"PK\x03\x04": "a zip archive or a pickled checkpoint, not safetensors",
}


class Entry(NamedTuple):
    dtype: str
    shape: list[int]
    start: int  # bytes into the file
    end: int


class Header(NamedTuple):
    path: Path
    entries: dict[str, Entry]
    metadata: dict[str, Any]

    def read(self, entry: Entry) -> bytes:
        with self.path.open("rb") as file:
            file.seek(entry.start)
            return file.read(entry.end - entry.start)


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            size, start = os.fstat(file.fileno()).st_size, file.read(64)
            length = int.from_bytes(start[:8], "little")
            if not start[8:].lstrip().startswith(b"{") or length > LONGEST_HEADER:
                raise BadInput(f"{path}: {_other_file(start)}")
            if size < 8 + length:
                raise BadInput(f"{path}: cut off after {size:,} of at least {8 + length:,} bytes: download it again")
            file.seek(8)
            described = json.loads(file.read(length))
        metadata = dict(described.pop("__metadata__", None) or {})
        entries = {key: _entry(8 + length, value) for key, value in described.items()}
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror or error}") from None
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise BadInput(f"{path}: a damaged safetensors file ({str(error)[:120]!r}): download it again") from None
    whole = max((entry.end for entry in entries.values()), default=8 + length)
    if size < whole:
        raise BadInput(f"{path}: cut off after {size:,} of {whole:,} bytes: download it again")
    if size > whole:
        raise BadInput(f"{path}: a damaged safetensors file, of {size:,} bytes and not {whole:,}: download it again")
    return Header(path, entries, metadata)


def _entry(data_start: int, described: dict[str, Any]) -> Entry:
    shape, (start, end) = list(described["shape"]), described["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, start, end - start)):
        raise ValueError("a shape or an offset is not a whole number")
    return Entry(str(described["dtype"]), shape, data_start + start, data_start + end)


def _other_file(start: bytes) -> str:
    if not start:
        return "an empty file"
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((what for magic, what in _OTHER_FILES.items() if start.startswith(magic)), "not a safetensors file")
