"""Run with the native replay: makes the suite's calls at many sizes, and compares templates' plans with Python's.

No kernel runs. What is compared is all that a launch is given, and the results' layouts.
"""

import collections
import ctypes
import itertools
import random
import sys

import torch

import flag_gems
from flag_gems.harness.calls import quietly, tensors_in
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import DECLARED
from flag_gems.runtime.devices.capabilities import GPU_CAPABILITIES
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.planning.planner import Planning
from flag_gems.runtime.planning.variants import runtime_types
from flag_gems.testing import suite
from flag_gems.vendors.interpreter.native import NativeTable

MOST_ELEMENTS = 2**21


class Recording(NativeTable):
    launches = []

    def launch(self, words, grid, stream, parameters):
        variant = driver.numbered_kernels[words[0]].variant
        given = (ctypes.c_int64.from_address(parameters[i]) for i in itertools.count())
        values = []
        for name in runtime_types(variant.signature):
            word = next(given)
            if name.startswith("tensordesc"):
                _, rank, *block = (ctypes.c_int64 * 7).from_address(ctypes.addressof(word))
                values += [*block[:rank], *(next(given).value for _ in range(2 * rank))]
            else:
                values.append(word.value % 64 if name.startswith("*") else word.value)  # allocations are aligned to 64
        self.launches.append((words[0], grid[:3], values))


def resized(call, old, new):
    """With every size and integer `old` changed to `new`. Tensors keep the order of their dims."""

    def change(value):
        if isinstance(value, (list, tuple)):
            return [change(each) for each in value]
        if not isinstance(value, torch.Tensor):
            return new if type(value) is int and value == old else value
        order = sorted(range(value.ndim), key=value.stride, reverse=True)
        return torch.empty_permuted(change(value.shape), order, dtype=value.dtype).zero_()

    return call.but(arguments=tuple(change(call.arguments)))


def outcome(call):
    Recording.launches.clear()
    torch.manual_seed(0)
    try:
        results = [(each.shape, each.stride(), each.dtype) for each in tensors_in(call())]
    except Exception as error:
        results = type(error)
    return results, list(Recording.launches)


def sweeps(op, draw, calls_per_op):
    dtype = next((each for each in (torch.bfloat16, torch.float32) if each in op.dtypes), op.dtypes[0])
    calls = [
        each
        for each in itertools.islice(suite.own_calls(op, "cpu", dtype), 4 * calls_per_op)
        if not (each.declined or each.faults or DECLARED[each.key].composed)
        and all(tensor.dtype is not torch.bool or "index" not in each.key for tensor in each.tensors)
        and each.key != "segment_reduce"  # it raises by a flag that its kernels would have written
        and any(size > 1 for tensor in each.tensors for size in tensor.shape)
    ]
    for call in draw.sample(calls, min(calls_per_op, len(calls))):
        old = draw.choice([size for tensor in call.tensors for size in tensor.shape if size > 1])
        room = min((MOST_ELEMENTS / (each.numel() + 1)) ** (1 / max(each.shape.count(old), 1)) for each in call.tensors)
        large = draw.randint(old, max(old, int(old * room**0.8)))
        sizes = [around + draw.randrange(6) * draw.choice((1, 8)) for around in (old, large) for _ in range(8)]
        sizes = [size for size in dict.fromkeys(sizes) if size <= old * room]
        yield [resized(call, old, size) for size in draw.sample(sizes, len(sizes))]


def main(seed, ops_wanted, calls_per_op):
    draw, counts, plan = random.Random(seed), collections.Counter(), Planning.plan

    def counted(self, *arguments):
        counts["planned"] += 1
        return plan(self, *arguments)

    Planning.plan = counted
    ops = sorted(suite.all_ops().values(), key=lambda op: op.name)
    always = [op for op in ops if op.family in ("matmul", "attention")]
    for op in always + draw.sample(ops, min(ops_wanted, len(ops))):
        for sweep in sweeps(op, draw, calls_per_op):
            checks = []
            with flag_gems.use_gems(include=list(op.keys) if "::" not in op.keys[0] else [], policy="triton"):
                for call in sweep:
                    before = counts["planned"]
                    from_template = outcome(call)
                    if before == counts["planned"]:
                        counts["served"] += bool(from_template[1])
                        checks.append((call, from_template))
                for call, from_template in checks:
                    get_overrides().forget_plans()
                    assert outcome(call) == from_template, str(call)
    print(counts["served"])


driver = get_backend_state().driver
driver.table, driver.capabilities = Recording(driver), GPU_CAPABILITIES
quietly(lambda: main(*map(int, sys.argv[1:])))
