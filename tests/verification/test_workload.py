"""`flag_gems.verify()`: what it catches, what it lets pass, and that the run stays the user's."""

import gc
import json
import threading
import weakref
from pathlib import Path

import faulty
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import flag_gems
from flag_gems import logging_utils
from flag_gems.accuracy import agreement
from flag_gems.cli.demo_model import Transformer
from flag_gems.harness.calls import call
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.precision_register import PrecisionCheckRegister
from flag_gems.verification import copies, reproducer, shadow

DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture(autouse=True)
def setting(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMS_POLICY", "triton")
    monkeypatch.setattr(reproducer, "cache_root", lambda: tmp_path)
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=flag_gems.device).to(dtype)


def only(*keys):
    """Far quicker than enabling every op."""
    return flag_gems.only_enable(include=[key for key in keys if "::" not in key])


def keys(report):
    return [each.key for each in report.findings]


def assert_reproduces(finding):
    with pytest.raises(AssertionError, match="disagree with stock") as raised:
        exec(finding.reproducer, {})
    assert finding.call in str(raised.value)


def test_names_a_wrong_kernel_and_reproduces_it(capsys):
    x, y = randn(30, 20).t(), randn(61)[1::2]
    with faulty.spoiled("mul.Tensor", 1.001):
        with flag_gems.verify() as report:
            (x * y + 1).cos().sum()
        [finding] = report.findings
        assert finding.op == "mul" and "float32[20, 30] strides [1, 20]" in finding.call
        assert {"add.Tensor", "cos", "sum"} <= report.checked.keys() and not report.unchecked
        printed = capsys.readouterr().err
        assert str(finding) in printed and "1 disagree with stock, in mul" in printed
        assert len(finding.reproducer.splitlines()) == 5
        assert_reproduces(finding)
        with flag_gems.enable(unused=report.exclude), flag_gems.verify() as without:
            (x * y + 1).mul_(2)
        assert without.checked.keys() == {"add.Tensor"} and not without.findings
    exec(finding.reproducer, {})  # the kernel is mended


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "key, code",
    [
        ("add_.Tensor", lambda x: x.add_(x)),
        ("sin.out", lambda x: torch.sin(x, out=x.new_empty(0))),
        ("_foreach_mul_.Scalar", lambda x: torch._foreach_mul_([x, x.clone()], 0.3)),
        ("mm", lambda x: x @ x.t()),
        ("_softmax", lambda x: (x * 1e9).softmax(-1)),
        ("silu_backward", lambda x: F.silu(x.requires_grad_()).backward(x.detach())),
        ("flag_gems::gated", lambda x: flag_gems.silu_and_mul(x, x)),
        ("flag_gems::norm_backward", lambda x: flag_gems.add_rms_norm(x.requires_grad_(), x, [24], x[0]).backward(x)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_catches_a_small_error_in_small_values(key, code, dtype):
    x = randn(6, 24, dtype=dtype) * 1e-9
    with faulty.spoiled(key, 1.06 if dtype is torch.bfloat16 else 1.0002):
        with only(key), flag_gems.verify() as report:
            code(x)
        assert keys(report) == [key]
        assert_reproduces(report.findings[0])


@pytest.mark.parametrize("fault", [dict(factor=0.0), dict(offset=float("nan"))])
def test_catches_one_wrong_element_beside_a_mask(fault):
    scores, mask = randn(40, 40, dtype=torch.bfloat16), torch.full((40, 40), -3e38).triu(1).to(flag_gems.device)
    scores[-1, -1] = 0.5
    with faulty.spoiled("add.Tensor", last=1, **fault), only("add"), flag_gems.verify() as report:
        scores + mask.to(torch.bfloat16)
    assert "1 of 1600 elements are off; at [39, 39]" in report.findings[0].problem


def test_catches_wrong_attention_gradients():
    q, k, v = (randn(1, 2, 20, 16, dtype=torch.bfloat16).requires_grad_() for _ in range(3))
    key, grad = "flag_gems::_attention_backward", randn(1, 2, 20, 16, dtype=torch.bfloat16) * 1e-7
    with faulty.spoiled(key, 1.2), only(), flag_gems.verify() as report:
        flag_gems.scaled_dot_product_attention(q, k, v, is_causal=True).backward(grad)
    assert keys(report) == [key] and report.checked["flag_gems::_attention"]


def test_catches_other_faults(device):
    x, index = randn(50), torch.arange(50, device=device)
    with (
        faulty.spoiled("cos", 2.0, argument=0),
        faulty.spoiled("bitwise_not", offset=1.0),
        faulty.spoiled("uniform_", 0.5),
        faulty.spoiled("floor", offset=1.0),
        flag_gems.verify() as report,
    ):
        x.cos(), ~index, torch.rand(500, device=device), (x * 9).round().floor()
    assert keys(report) == ["cos", "bitwise_not", "uniform_", "floor"]
    assert report.findings[0].problem == "it overwrote its input `self`"


def test_sees_threads_direct_calls_and_calls_inside_stock():
    x = randn(4, 5)
    with faulty.spoiled("exp", 2.0), faulty.spoiled("tanh", 2.0), faulty.spoiled("copy_", 2.0):
        with flag_gems.only_enable(include=["exp", "copy_"]), flag_gems.verify() as report:
            thread = threading.Thread(target=x.exp)
            thread.start()
            thread.join()
            flag_gems.tanh(x), x.clone(), x.sin()
        assert keys(report) == ["exp", "tanh", "copy_"] and "sin" not in report.checked
        for finding in report.findings:
            assert "torch.tensor([" in finding.reproducer  # small inputs need no file
            assert_reproduces(finding)


def test_blames_the_inner_op_of_a_composed_one(device):
    x, weight, target = randn(5, 16), randn(9, 16), torch.arange(5, device=device)
    with faulty.spoiled("mm.out", 2.0), only("mm"), flag_gems.verify() as report:
        flag_gems.fused_linear_cross_entropy(x, weight, target)
    assert keys(report) == ["mm.out"]


def test_checks_a_call_that_is_handed_over_as_a_whole():
    x = randn(5, 4)
    with flag_gems.verify() as report:
        x[x > 0]
    assert report.checked["index.Tensor"] == 2  # by the mask, and inside that by its positions
    assert not [key for key in report.checked if "::" in key]


def test_catches_an_external_kernel_chosen_meanwhile():
    x = randn(4)
    flag_gems.KERNEL_REGISTRY.register("neg", "default", "mine", lambda x: x.clone())
    try:
        with only("neg"), flag_gems.verify() as report:
            flag_gems.KERNEL_REGISTRY.prefer("neg", "default", "mine")
            x.neg()
    finally:
        flag_gems.KERNEL_REGISTRY.unregister("neg", "default", "mine")
    assert keys(report) == ["neg"]


def test_checks_each_distinct_call_once():
    x = randn(4, 6)
    for times, expected in ((1, 1), (3, 3)):
        with only("mul", "sum", "pow", "neg"), flag_gems.verify(times=times) as report:
            for step in range(4):
                x * (0.1 + step / 100), x.sum(-1), x.sum(-2), x**2, x**3, x.neg(), x.t().neg()
        assert report.checked == {
            "mul.Tensor": expected,
            **dict.fromkeys(("sum.dim_IntList", "pow.Tensor_Scalar", "neg"), 2 * expected),
        }


def workload(dtype):
    """Returns all that could tell whether it was watched."""
    device = flag_gems.device
    torch.manual_seed(1)
    own = torch.Generator(device).manual_seed(2)
    model = Transformer(16, 32, 1, 5).to(device, dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=True)
    flag_gems.reset_stats()
    with flag_gems.enable():
        tokens = torch.randint(16, (1, 5), device=device, generator=own)
        logits = checkpoint(lambda each: F.dropout(model(each), 0.2), tokens, use_reentrant=False)
        gated = checkpoint(flag_gems.silu_and_mul, logits, logits, use_reentrant=False)
        F.cross_entropy(gated[0], tokens[0]).backward()
        optimizer.step()
        with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
            chosen = torch.multinomial((logits[0] @ logits[0].t()).float().softmax(-1), 1).add_(1)
        torch.ops.aten.native_dropout(logits.detach(), 0.5, True)
    states = [own.get_state(), torch.rand(3, device=device)]
    versions = [torch_private.version_of(each) for each in model.parameters()]
    return [*model.parameters(), chosen, *states], versions, dict(flag_gems.stats())


def test_the_run_is_undisturbed_and_raises_no_false_alarm():
    plain = workload(torch.bfloat16)
    table = torch_private.dispatch_table("add.Tensor")
    with flag_gems.verify(enable=False) as report:
        watched = workload(torch.bfloat16)
    assert all(torch.equal(a, b) for a, b in zip(plain[0], watched[0])) and plain[1:] == watched[1:]
    assert not report.findings and not report.unchecked
    assert {"flag_gems::gated_backward", "silu_backward", "native_dropout", "multinomial"} <= report.checked.keys()
    assert torch_private.dispatch_table("add.Tensor") == table and not flag_gems.all_registered_keys()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("most_in_float64", [2**31, 0])
def test_cancellation_and_ties_are_no_alarm(dtype, most_in_float64, monkeypatch):
    monkeypatch.setattr(shadow, "MOST_IN_FLOAT64", most_in_float64)
    x = randn(4, 300) * torch.logspace(-6, 3, 4, device=flag_gems.device)[:, None]
    x = torch.cat([x, -x.flip(1)], 1).to(dtype)
    with flag_gems.verify() as report:
        x.sum(1), x.sum(), x.cumsum(1), x @ torch.ones_like(x).t(), F.layer_norm(x + 100, [600])
        x[:, :30].sign().topk(5), x[:, :30].sign().median(1), F.gelu(x), x.log()
    assert len(report.checked) > 10 and not report.findings and not report.unchecked


def test_large_operands_are_shared_and_compared_in_pieces(monkeypatch):
    for module, name, value in ((shadow, "MOST_TO_COPY", 0), (shadow, "_SMALL", 0), (agreement, "PIECE", 64)):
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(shadow, "MOST_IN_FLOAT64", 0)
    monkeypatch.setattr(reproducer, "MOST_TO_SAVE", 0)
    x, y = randn(3, 5, 100), randn(3, 5, 100)
    before = shadow.Shadow(call("add_.Tensor", x, y), None, 0.0).before
    assert before.tensors[0].data_ptr() != x.data_ptr() and before.tensors[1].data_ptr() == y.data_ptr()
    with faulty.spoiled("add_.Tensor", offset=1.0, last=1):
        with only("add_"), flag_gems.verify() as report:
            x.add_(y)
        assert "at [2, 4, 99]" in report.findings[0].problem and "uniform_" in report.findings[0].reproducer
        assert_reproduces(report.findings[0])


def test_copies_are_freed_without_the_garbage_collector(monkeypatch):
    made, make = [], copies.laid_out_like
    monkeypatch.setattr(copies, "laid_out_like", lambda *args: made.append(weakref.ref(new := make(*args))) or new)
    x = randn(4, 40)
    x = torch.cat([x, -x], 1)
    gc.disable()
    try:
        with only("mul_", "sum"), flag_gems.verify():
            x.mul_(3).sum(1), flag_gems.silu_and_mul(x, x)
            assert made and not any(each() is not None for each in made)
    finally:
        gc.enable()


def test_a_slice_costs_only_its_own_memory():
    cache = randn(100, 50)
    copied = copies.copy(call("add.Tensor", cache[40, 1:], cache[40, :-1])).tensors
    assert copied[0].untyped_storage().nbytes() < 300 and copied[0].data_ptr() - copied[1].data_ptr() == 4
    assert copied[0].data_ptr() % 16 == cache[40, 1:].data_ptr() % 16 and torch.equal(copied[0], cache[40, 1:])


def test_says_what_it_could_not_check(monkeypatch):
    q = randn(1, 1, 4, 16)
    with flag_gems.verify() as report:
        flag_gems.scaled_dot_product_attention(q, q, q, dropout_p=0.5)
        monkeypatch.setattr(copies, "room", lambda: 0)
        q.add_(1)
        with pytest.raises(RuntimeError, match="must match the size"):
            q + q[..., :3]
    assert "dropout mask" in str(report) and "add_.Tensor (1): there is no memory for a copy" in str(report)


@pytest.mark.parametrize("bad", [dict(times=0), dict(rtol=-1), dict(atol=float("nan")), dict(atol="1")])
def test_refuses_bad_options(bad):
    with pytest.raises(ValueError, match=next(iter(bad))), flag_gems.verify(**bad):
        pass


@pytest.mark.parametrize(
    "options, lines",
    [({}, 1), (dict(log_once=False, max_checks=2), 2), (dict(rtol=0.01), 0), (dict(atol=1.0), 0)],
)
def test_precision_check(options, lines, tmp_path):
    path, x = tmp_path / "logs" / "precision.log", randn(4)
    with faulty.spoiled("sin", 1.001):
        logging_utils.enable_precision_check(path=path, **options)
        try:
            flag_gems.only_enable(include=["sin", "cos"], registrar=PrecisionCheckRegister)
            x.cos(), x.sin(), x.sin(), x.sin()
        finally:
            logging_utils.disable_precision_check()
        x[:3].sin()
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    sample = json.loads((Path(__file__).parent / "data" / "precision_v1.log").read_text())
    assert len(entries) == lines and "sin" in flag_gems.all_registered_keys()
    assert path.stat().st_mode & 0o777 == 0o600
    for entry in entries:
        assert entry.keys() == sample.keys() and all(entry[name] == sample[name] for name in ("version", "op", "key"))


@pytest.mark.gpu
def test_a_graph_is_captured_unchecked():
    x, graph = randn(8), torch.cuda.CUDAGraph()
    with flag_gems.verify() as report:
        with torch.cuda.graph(graph):
            y = x * 3
        graph.replay()
        assert not report.checked["mul.Tensor"] and "captured" in str(report)
        assert torch.equal(y, x * 3) and report.checked["mul.Tensor"]
