"""Text without its paths and the user's name."""

import getpass
import re
from contextlib import suppress
from pathlib import Path

_ROOT = r"(?:[A-Za-z]:|~|\.{1,2})?[/\\]"
_END = r"(?<!\.\w)(?<!\.\w\w)(?<!\.\w{3})"  # a file's name has been reached
# A word that says something of a path. Before a capital, it may be part of a folder's name instead.
_PROSE = (
    r"(?:a|an|and|are|as|at|because|but|by|can|cannot|could|did|does|exists|failed|for|from|had|has|in|instead|into|is"
    r"|line|must|no|not|of|on|or|returned|so|than|then|to|was|when|which|while|with)(?!\S)(?! [A-Z])"
)
_WORD = r"[^\s,;:\"]*[^\s,;:\"']"
_QUOTED = r"(?<!\w)(['\"`])(?:(?!\1(?!\w))[^\n])*?[/\\][^\n]*?\1(?!\w)"
# Folder names may hold spaces, so a path goes on over words until a file's name, punctuation, prose or another path.
# Words that lead to another slash are part of it whatever they are.
_INSIDE = rf"(?:,? (?!{_ROOT}|-\w)[^\s/\\:\"']+)+[/\\][^\s,;\"]*"
_BARE = rf"[^\s'\"=]*[/\\][^\s,;\"]*(?:{_END}(?<![:.]){_INSIDE}|{_END}(?<![:.]) (?!{_ROOT}|-\w|{_PROSE}){_WORD})*"
_PATH = re.compile(f"{_QUOTED}|{_BARE}")


def anonymous(text: str) -> str:
    with suppress(RuntimeError):  # not every user has a home
        if len((home := Path.home()).parts) > 1:  # known for certain, whatever is in its name
            text = text.replace(str(home), "/home").replace(repr(str(home))[1:-1], "/home")
    text = _PATH.sub(_placeholder, text)
    with suppress(OSError, KeyError, ImportError):  # or a name
        text = re.sub(rf"\b{re.escape(getpass.getuser())}\b", "<user>", text, flags=re.IGNORECASE)
    return text


def _placeholder(path: re.Match[str]) -> str:
    quote = path[1] or ""
    return f"{quote}<path>{quote}{':' * path[0].endswith(':')}"
