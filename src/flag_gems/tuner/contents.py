"""Summarises a recorded tensor's data, and makes up valid data from such a summary.

Workloads are copied to other machines, so a summary must not give away the user's data, such as token ids. It holds a
rounded range that lies inside the valid one: an index stays in bounds, and a probability below 1.
"""

from __future__ import annotations

import decimal
import math
import re
import statistics
from typing import Any

import torch

Description = dict[str, Any]

# Arguments that say how a batch is laid out. They decide the work, and random ones would be invalid.
_LAYOUT_ARGUMENT = re.compile(r"(^|_)(offs|offsets|starts|ends|counts|lengths|repeats|cum_seq|table)($|_)|bag")
_MOST_VALUES = 1024  # of such an argument, to keep whole
_SAMPLE = 4096


def summarise(tensor: torch.Tensor, argument: str) -> Description:
    """Calls no composed op, which would run our kernels in the middle of a recording."""
    flat = tensor.detach().reshape(-1)
    if tensor.is_floating_point():
        return _of_floats([each for each in flat[:: len(flat) // _SAMPLE | 1].tolist() if abs(each) < 1e30])
    if tensor.dtype is torch.bool:
        return {"share": flat.sum().item() / len(flat)}
    if _LAYOUT_ARGUMENT.search(argument) and len(flat) <= _MOST_VALUES:
        return {"values": flat.tolist()}
    return _of_integers(flat.long(), is_layout=bool(_LAYOUT_ARGUMENT.search(argument)))


def _of_floats(sample: list[float]) -> Description:
    if not sample:
        return {}
    mean = statistics.fmean(sample)
    deviation = math.sqrt(statistics.fmean([(each - mean) ** 2 for each in sample]))
    two_digits = decimal.Context(2, decimal.ROUND_DOWN).create_decimal
    rounded = [float(two_digits(each)) for each in (min(sample), max(sample), mean, deviation)]
    return {"range": rounded[:2], "normal": rounded[2:]}


def _of_integers(flat: torch.Tensor, is_layout: bool) -> Description:
    count = len(flat)
    low, high = (int(each.item()) for each in flat.aminmax())
    is_distinct = count <= high - low + 1 <= 2**26 and bool(flat.sort().values.diff().all())
    if not is_layout:
        bits = 4 if count >= 64 else 1
        # A single negative value is a marker, such as `ignore_index`, and the values next to it are invalid.
        is_signed = low < 0 and bool(((flat < 0) & (flat != low)).any())
        low = rounded_towards_zero(low, bits) if is_signed else int(low > 0)
        high = max(rounded_towards_zero(high + 1, bits) - 1, min(high, low + count - 1) if is_distinct else low, low)
    is_sorted = bool((flat[1:] >= flat[:-1]).all())
    return {"range": [low, high], "sorted": is_sorted, "distinct": is_distinct and count <= high - low + 1}


def rounded_towards_zero(number: int, bits: int = 1) -> int:
    """With only its leading `bits` bits."""
    dropped = max(number.bit_length() - bits, 0)
    return (abs(number) >> dropped << dropped) * (-1 if number < 0 else 1)


def make_up(summary: Description, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`count` values that fit `summary`, in `dtype` or a wider one."""
    if "values" in summary:
        return torch.tensor(summary["values"], dtype=dtype, device=device)
    if dtype is torch.bool:  # the exact number of true elements, on which another argument's size may depend
        return torch.randperm(count, device=device) < round(summary.get("share", 0.5) * count)
    if dtype.is_floating_point:
        mean, deviation = summary.get("normal", (0, 1))
        return (torch.randn(count, device=device) * deviation + mean).clamp(*summary.get("range", (-4, 4)))
    low, high = summary.get("range", (0, 0))
    if summary.get("distinct"):
        values = torch.randperm(high - low + 1, device=device)[:count] + low
    else:
        values = torch.randint(max(low, -(2**62)), min(high, 2**62 - 1) + 1, (count,), device=device)
    return values.sort().values if summary.get("sorted") else values


def check(summary: Description, count: int) -> None:
    """Raises if `make_up` could not use a summary that was read from a file."""
    for name, length in (("values", count), ("range", 2), ("normal", 2)):
        numbers = summary.get(name)
        if name in summary and (
            len(numbers or ()) != length or not all(isinstance(x, (int, float)) for x in numbers or ())
        ):
            raise ValueError(f"`{name}` must be a list of {length} numbers")
    low, high = summary.get("range", (0, 0))
    if not low <= high or not 0 <= summary.get("share", 0) <= 1:
        raise ValueError("`range` is reversed, or `share` is not from 0 to 1")
