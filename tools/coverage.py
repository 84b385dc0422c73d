"""Lists, by family, the aten overloads that FlagGems registers or that models call, and that have no kernel here.

python tools/coverage.py                  the share of each family, and what is missing and why
python tools/coverage.py index models -v  only these families, with the overloads that decompose too

An overload counts if we declare it, or if PyTorch composes it of other ops and a small call of it, traced by the
profiler, launches our kernels and reaches no kernel of stock's. Run it on a GPU or with GEMS_VENDOR=interpreter.
"""

from __future__ import annotations

import argparse
import collections
import csv
import itertools
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import flag_gems
from flag_gems.harness.calls import AtenCall, call
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import DECLARED, schema_for

DATA = Path(__file__).parent / "coverage_data"
# These allocate, resize or read one value back: there is nothing for a kernel to do.
NO_WORK = {"empty", "empty_like", "empty_permuted", "empty_strided", "resize_", "set_", "_local_scalar_dense"}


class Verdict(NamedTuple):
    covered: bool
    why: str


def families() -> dict[str, list[str]]:
    """FlagGems' keys that have a kernel in PyTorch, and as `models` what twelve Hugging Face models call on a GPU."""
    by_family = collections.defaultdict(list)
    for name in ("flaggems.tsv", "models.tsv"):
        for row in csv.DictReader((DATA / name).read_text().splitlines(), delimiter="\t"):
            if row.get("class", "kernel") == "kernel":
                by_family[row.get("family", "models")].append(row["key"])
    return dict(sorted(by_family.items()))


def _is_composed_by_stock(key: str) -> bool:
    return not any(torch_private.has_kernel(key, backend) for backend in ("CPU", "CUDA"))


def _does_no_work(key: str) -> bool:
    return key.partition(".")[0] in NO_WORK or schema_for(key).is_view


def _written_samples(key: str) -> list[AtenCall]:
    """For the overloads whose arguments have to agree in ways that their types do not tell."""
    x = torch.rand(4, 4, device=flag_gems.device)
    mask, index, image = x > 0.5, torch.arange(4, device=x.device), x.expand(1, 1, 4, 4)
    statistics = (x, x[0], x[0], x[1].clone(), x[2].clone())
    arguments = {
        "_batch_norm_no_update": (*statistics, 0.1, 1e-5),
        "_batch_norm_with_update_functional": (*statistics, 0.1, 1e-5),
        "_fused_adam": ([x], [x], [x], [x], [], [x.new_ones(())], 0.1, 0.9, 0.99, 0.0, 1e-8, False, False),
        "_native_batch_norm_legit_functional": (*statistics, True, 0.1, 1e-5),
        "_native_batch_norm_legit_no_training": (*statistics, 0.1, 1e-5),
        "affine_grid_generator": (x[None, :2, :3], [1, 1, 4, 4], False),
        "pixel_unshuffle.out": (image, 2, x.new_empty(0)),
        "_unsafe_masked_index": (x, mask, [index], 0),
        "_unsafe_masked_index_put_accumulate": (x, mask, [index], x),
        "as_strided_scatter": (x, x, [4, 4], [1, 4]),
        "convolution": (image, image, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1),
        "diagonal_backward": (x[0], [4, 4], 0, 0, 1),
        "diagonal_scatter": (x, x[0]),
        "masked_scatter_backward": (x, mask, [4, 4]),
        "select_scatter": (x, x[0], 0, 1),
        "split_with_sizes_copy": (x, [1, 3]),
    }
    return [call(key, *arguments[key])] if key in arguments else []


def _guessed_samples(key: str) -> Iterator[AtenCall]:
    schema, device = schema_for(key), torch.device(flag_gems.device)
    kinds = itertools.product((torch.float32, torch.int64, torch.bool), ((4, 4), (4,), ()), ([4, 4], [1, 0]), (2, 1, 0))
    for dtype, shape, sizes, number in kinds:
        x = (torch.rand(shape, device=device) * 0.5 + (0.25 if dtype.is_floating_point else 1)).to(dtype)
        by_type = {"Tensor": x, "List[Tensor]": [x, x], "List[int]": sizes, "int": number, "float": 0.5, "bool": False}
        arguments: list[Any] = []
        for position, (name, kind) in enumerate(zip(schema.names, schema.types)):
            value = by_type.get(kind, {"start": 0, "step": 1}.get(name, number) if kind == "number" else None)
            if position >= schema.inputs:
                value = x.new_empty(0)
            elif kind == "Device" or not schema.required[position]:
                value = device if kind == "Device" else schema.defaults[position]
            arguments.append(value.clone() if isinstance(value, torch.Tensor) else value)
        yield AtenCall(key, tuple(arguments))


def _sample(key: str) -> AtenCall | None:
    """The first small call that stock accepts."""
    for sample in _written_samples(key) or _guessed_samples(key):
        try:
            sample.copy()()
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        return sample
    return None


def _stock_kernels(event: Any) -> Iterator[str]:
    key = event.name.removeprefix("aten::") + (f".{event.overload_name}" if event.overload_name else "")
    if key in DECLARED or torch_private.find_overload(key) is None or _does_no_work(key):
        return
    if not _is_composed_by_stock(key):
        yield key
        return
    for child in event.cpu_children:
        yield from _stock_kernels(child)


def trace(sample: AtenCall) -> Verdict:
    with_overloads = torch.profiler._ExperimentalConfig(capture_overload_names=True)  # type: ignore[call-arg]
    with flag_gems.use_gems(policy="triton"):
        flag_gems.reset_stats()
        with torch.autograd.profiler.profile(experimental_config=with_overloads, use_kineto=True) as profile:
            sample()
    counts = flag_gems.stats()
    in_stock = {key for key, each in counts.items() if each.stock}
    in_stock.update(key for event in profile.function_events if not event.cpu_parent for key in _stock_kernels(event))
    if in_stock:
        return Verdict(False, f"reaches stock's {', '.join(sorted(in_stock))}")
    if not counts:
        return Verdict(False, "launches none of our kernels on this device")
    return Verdict(True, f"decomposes into {', '.join(sorted(counts))}")


def judge(key: str) -> Verdict:
    get_backend_state().load()
    if key in DECLARED:
        return Verdict(True, "")
    if torch_private.find_overload(key) is None:
        return Verdict(False, "is not in this PyTorch")
    if _does_no_work(key):
        return Verdict(True, "needs no kernel")
    if not _is_composed_by_stock(key):
        return Verdict(False, "has no kernel here")
    with warnings.catch_warnings(), flag_gems.disable():
        warnings.simplefilter("ignore")
        sample = _sample(key)
        return trace(sample) if sample else Verdict(False, "fails in stock on every small call that was tried")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = families()
    parser.add_argument("families", nargs="*", help=", ".join(known))
    parser.add_argument("-v", "--verbose", action="store_true")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.families if name not in known]:
        parser.error(f"no family is called {unknown[0]!r}. Choose from: {', '.join(known)}")
    if flag_gems.vendor_name is None:
        parser.error("there is no accelerator: set GEMS_VENDOR=interpreter")
    for family in arguments.families or known:
        verdicts = {key: judge(key) for key in known[family]}
        covered = sum(each.covered for each in verdicts.values())
        print(f"{family}: {covered} of {len(verdicts)} ({covered / len(verdicts):.0%})")
        for key, each in verdicts.items():
            if not each.covered or (arguments.verbose and each.why):
                print(f"  {'+' if each.covered else '-'} {key} {each.why}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
