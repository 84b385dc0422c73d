"""Run with the native replay: prints the ops that Python plans again at lengths like those before. No kernel runs."""

import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.devices.capabilities import CUDA_STOCK, GPU_CAPABILITIES
from flag_gems.runtime.planning.planner import Planning
from flag_gems.vendors.interpreter.native import NativeTable


class Idle(NativeTable):
    def launch(self, *arguments):
        pass


def floats(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)


def ints(*shape):
    return torch.empty(shape, dtype=torch.int64)


def results(n):
    rows, hidden, scores, mask = floats(8, n), floats(8, n, 256), floats(2, 4, n, n), ints(2, n).bool()
    heads, weight, table = hidden.view(8, n, 4, 64).transpose(1, 2), floats(256), floats(5000, 256)
    yield from (rows.softmax(-1), scores.softmax(-1), rows.log_softmax(-1), hidden.softmax(1))
    yield from (hidden.sum(), hidden.sum((0, 1)), rows.mean(-1), rows.amax(-1), rows.argmax(-1), rows.var(-1))
    yield from (F.layer_norm(hidden, [256], weight, weight), F.rms_norm(hidden, [256], weight), hidden.norm(dim=-1))
    yield F.batch_norm(floats(4, 256, n), None, None, weight, weight, True)
    yield F.cross_entropy(floats(n, 5000), ints(n))
    yield from (F.linear(floats(n, 256), table), floats(8, n, 64) @ floats(8, 64, n))
    yield from (F.embedding(ints(8, n), table), table[ints(n)], table.index_select(0, ints(n)))
    yield from (floats(n, 100).gather(1, ints(n, 1)), mask[ints(2, 1, 1, 1), ints(1, 1, 1, n)])
    yield from (ints(8, n).cumsum(-1), rows.sort()[0], rows.topk(4)[0], floats(n, 64).topk(4)[0], mask.all())
    yield from (scores.tril(), scores.masked_fill(mask[:, None, None], 0), ints(1, n) <= ints(n, 1))
    yield from (F.pad(rows, (0, 1)), heads.contiguous(), heads * floats(n, 64), torch.cat((heads, heads), -1))


driver, plan, planned = get_backend_state().driver, Planning.plan, []
driver.table, driver.capabilities, driver.stock = Idle(driver), GPU_CAPABILITIES, CUDA_STOCK
Planning.plan = lambda self, *arguments: planned.append(self.key) or plan(self, *arguments)
with flag_gems.use_gems(policy="triton"):
    for lengths in (range(1096, 1152, 16), range(1093, 1152, 16)):
        always = None
        for n in lengths:
            planned.clear()
            for each in results(n):
                if each.requires_grad:
                    each.backward(torch.empty_like(each))
            always = set(planned) if always is None else always & set(planned)
        print(*sorted(always), end="\n" * bool(always))
