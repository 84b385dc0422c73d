"""Writes docs/ops.md from the declarations. With --check, fails if the page is out of date."""

from __future__ import annotations

import collections
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from flag_gems.runtime.declare import is_own
from flag_gems.runtime.planning import dtypes
from flag_gems.testing.suite import Op, all_ops

PAGE = Path(__file__).resolve().parent.parent / "docs" / "ops.md"
GROUPS = {
    "all": dtypes.REAL,
    "floats": dtypes.FLOATS,
    "halves": dtypes.HALVES,
    "integers": dtypes.INTEGERS,
    "fp8": dtypes.FP8,
}
INTRODUCTION = """# Ops

`python tools/ops_table.py` writes this page from the declarations: {ops} ops, as {keys} aten overloads.
Many more reach these kernels through PyTorch's decompositions, such as `linear`, `zeros` and `cross_entropy`.
`python tools/coverage.py` lists what FlagGems has that is missing here.

Under Overloads, `op` stands for each name in the row, and `op_` for its in-place form.
The dtypes are those of the first tensor. `halves` are float16 and bfloat16, `floats` add float32 and float64,
`integers` are uint8 and int8 to int64, and `all` adds bool to those. Besides what its row says, every op declines:

- complex dtypes (but `mul` takes them), unsigned 16- to 64-bit and quantised ones, negative views and zero tensors;
- operands on several devices, other than a 0-dim CPU tensor that serves as a number;
- an output that overlaps another operand, unless the op is elementwise and the two are the same tensor;
- a non-empty `out=` of the wrong shape, and anything else that stock rejects or deprecates.
"""


def show_dtypes(declared: Sequence[torch.dtype]) -> str:
    left, names = list(declared), []
    for name, group in GROUPS.items():
        if set(group) <= set(left):
            names.append(name)
            left = [each for each in left if each not in group]
    return ", ".join(names + [dtypes.dtype_name(each) for each in left])


def cells(op: Op, keys: list[str]) -> str:
    """The op's row without its name, so that ops which differ in nothing else can share it."""
    variants = collections.defaultdict(list)
    for key in keys:
        base, _, variant = key.partition(".")
        variants[{op.name: "op", f"{op.name}_": "op_"}.get(base, base)].append(variant or "default")
    listed = "; ".join(
        f"`{base}`" + ("" if each == ["default"] else f" ({', '.join(each)})") for base, each in variants.items()
    )
    declines = "; ".join(dict.fromkeys(each.declines for each in op.declarations if each.declines))
    return f"{listed} | {show_dtypes(op.dtypes)} | {declines}"


def page() -> str:
    families: dict[str, dict[str, list[str]]] = collections.defaultdict(dict)
    counts = []
    for op in all_ops().values():
        if keys := [key for key in op.keys if not is_own(key)]:
            families[op.family].setdefault(cells(op, keys), []).append(f"`{op.name}`")
            counts.append(len(keys))
    lines = [INTRODUCTION.format(ops=len(counts), keys=sum(counts))]
    for family, rows in sorted(families.items()):
        lines += [f"## {family.capitalize()}\n", "| Ops | Overloads | Dtypes | Declines |", "|---|---|---|---|"]
        lines += [*(f"| {', '.join(names)} | {rest} |" for rest, names in rows.items()), ""]
    return "\n".join(lines)


def main() -> int:
    if "--check" not in sys.argv:
        PAGE.write_text(page())
        return 0

    # PyTorch's releases differ in their overloads, so only the ops and what they decline must be current.
    def essentials(text: str) -> set[tuple[str, ...]]:
        rows = [line.split("|") for line in text.splitlines() if line.startswith("| `")]
        return {(name.strip(), *row[3:]) for row in rows for name in row[1].split(",")}

    if essentials(PAGE.read_text()) != essentials(page()):
        print(f"{PAGE} is out of date: run python tools/ops_table.py", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
