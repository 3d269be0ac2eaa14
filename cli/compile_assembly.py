"""What an AMD binary's assembly says about it."""

import re
from collections import Counter, defaultdict
from typing import Any

_BLOCK = re.compile(r"^(?=\.LBB\d+_\d+:|; %bb\.\d+:)", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\t([a-z]\w+.*)", re.MULTILINE)
_SPILL = re.compile(r"^scratch_|; \d+-byte (Folded )?(Spill|Reload)")
_MATRIX = re.compile(r"v_(?:wmma|mfma)\w+")


def _bits(name: str) -> int:
    """From the end of a load's or a store's name: `b128`, `d16_hi_u8`, or before RDNA3 `dwordx4` and `ushort`."""
    if words := re.search(r"dword(?:x(\d))?", name):
        return 32 * int(words[1] or 1)
    return 8 if "byte" in name else 16 if "short" in name else int(re.findall(r"\d+", name)[-1])


def _loops(assembly: str) -> list[tuple[bool, list[str]]]:
    """Whether each loop is an innermost one, and its instructions. LLVM notes on each block which loop it is in."""
    bodies: dict[str, list[str]] = defaultdict(list)
    innermost = set()
    for block in _BLOCK.split(assembly):
        if member := re.search(r"in Loop: Header=(BB\w+)", block):
            bodies[member[1]] += _INSTRUCTION.findall(block)
        elif header := re.search(r"\A\.L(BB\w+):.*This (Inner )?Loop Header", block, re.DOTALL):
            bodies[header[1]] += _INSTRUCTION.findall(block)
            if header[2]:
                innermost.add(header[1])
    return [(name in innermost, body) for name, body in bodies.items()]


def _widths(instructions: list[str], access: str) -> dict[int, int]:
    names = (
        re.match(rf"(?:buffer|global|flat)_{access}_(\w+)", line) for line in instructions if not _SPILL.search(line)
    )
    return dict(sorted(Counter(_bits(name[1]) for name in names if name).items(), reverse=True))


def counted(counts: dict[Any, int] | None) -> str | None:
    return " ".join(f"{count}x{what}" for what, count in counts.items()) if counts else None


def describe(assembly: str) -> dict[str, Any]:
    def number(label: str) -> int:
        found = re.search(rf"{label}:\s+(\d+)", assembly)
        if found is None:
            raise ValueError(f"the assembly has no {label}")
        return int(found[1])

    instructions, loops = _INSTRUCTION.findall(assembly), _loops(assembly)
    loop = max((body for innermost, body in loops if innermost), key=len, default=[])
    return {
        "registers": number(".vgpr_count"),
        "spills": number(".vgpr_spill_count"),
        "spills_in_loop": sum(bool(_SPILL.search(line)) for _, body in loops for line in body),
        "occupancy": number("; Occupancy"),
        "instructions": len(instructions),
        "loop": len(loop) or None,
        "matrix_in_loop": sum(bool(_MATRIX.match(line)) for line in loop),
        "loads": _widths(instructions, "load"),
        "stores": _widths(instructions, "store"),
        "matrix": dict(Counter(found[0] for line in instructions if (found := _MATRIX.match(line)))),
    }
