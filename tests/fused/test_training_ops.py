"""The public functions that have gradients, against their eager formulas, and under PyTorch's other subsystems."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import flag_gems
from flag_gems.fused.loss import chunks
from flag_gems.fused.moe import reference as moe_reference
from flag_gems.fused.moe.gate import Gate
from flag_gems.fused.normalization import norm
from flag_gems.fused.rope.reference import rotated
from flag_gems.harness.calls import tensors_in
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.dispatch.slots import load_kernels
from flag_gems.testing.cases.fused import moe as fused_experts

ops = torch.ops.flag_gems
t = Tensors(flag_gems.device, torch.float32)


def labels(classes, *shape):
    return t.indices(classes, *shape).index_fill(-1, t.indices(1, 1), -100)


def rms(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-5)


def rotate(q, k, cos, sin, positions, interleaved=False):
    return [rotated(x, cos[positions], sin[positions], interleaved) for x in (q, k)]


def hugging_face_rope(q, k, cos, sin):
    def rope(x):
        first, second, rest = x.tensor_split([cos.shape[-1] // 2, cos.shape[-1]], -1)
        turned = torch.cat((first, second), -1) * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]
        return torch.cat((turned, rest), -1)

    return rope(q), rope(k)


def leaves(*shapes):
    return [t(*shape, grad=True) for shape in shapes]


def mixture():
    return [*leaves((5, 16), (3, 16, 16), (3, 16, 8), (5, 2)), fused_experts.choices(t, 5, 2, 3)]


# name: ours, the eager formula, the arguments
FUNCTIONS = {
    "gemma_norm": (
        lambda x, w: flag_gems.model_rms_norm(x, w, 1e-5, "gemma"),
        lambda x, w: rms(x) * (1 + w),
        lambda: leaves((2, 3, 24), (24,)),
    ),
    "sum_and_norm": (
        lambda x, r, w: flag_gems.model_rms_norm(x, w, 1e-5, residual=r),
        lambda x, r, w: (rms(x + r) * w, x + r),
        lambda: leaves((3, 24), (3, 24), (24,)),
    ),
    "long_rows": (
        lambda x, r, w: flag_gems.model_rms_norm(x, w, 1e-5, "gemma", r),
        lambda x, r, w: (rms(x + r) * (1 + w), x + r),
        lambda: leaves(*[(norm.LONGEST_ROW + 1,)] * 3),
    ),
    "add_rms_norm": (
        lambda x, r, w: flag_gems.add_rms_norm(x, r, (4, 6), w),
        lambda x, r, w: F.rms_norm(x + r, (4, 6), w, 1e-5),
        lambda: leaves((3, 4, 6), (3, 4, 6), (4, 6)),
    ),
    "fused_add_rms_norm": (
        lambda x, r, w: flag_gems.fused_add_rms_norm(x * 1, r * 1, [24], w),
        lambda x, r, w: (rms(x + r) * w, x + r),
        lambda: leaves((3, 24), (3, 24), (24,)),
    ),
    "skip_layer_norm": (
        lambda x, r, w, b: flag_gems.skip_layer_norm(x, r, [24], w, b),
        lambda x, r, w, b: F.layer_norm(x + r, [24], w, b),
        lambda: leaves((3, 24), (3, 24), (24,), (24,)),
    ),
    "rotary": (
        lambda *args: flag_gems.apply_rotary_pos_emb(*args, rotary_interleaved=True),
        lambda *args: rotate(*args, interleaved=True),
        lambda: [*leaves((2, 1, 3, 4, 8), (2, 1, 3, 2, 8)), t(9, 4), t(9, 4), t.indices(9, 2, 1, 3)],
    ),
    "rotary_in_place": (
        lambda q, k, *rest: flag_gems.apply_rotary_pos_emb(q * 1, k * 1, *rest, inplace=True),
        rotate,
        lambda: [*leaves((3, 4, 8), (3, 2, 8)), t(9, 4), t(9, 4), t.indices(9, 3)],
    ),
    "partial_rope": (
        flag_gems.model_rotary_pos_emb,
        hugging_face_rope,
        lambda: [*leaves((2, 4, 3, 10), (2, 2, 3, 10)), t(2, 3, 6), t(2, 3, 6)],
    ),
    "learned_rope": (
        lambda *args: flag_gems.model_rotary_pos_emb(*args, per_pair=True),
        lambda q, k, cos, sin: hugging_face_rope(q, k, cos.tile(2), sin.tile(2)),
        lambda: leaves((2, 4, 3, 8), (2, 2, 3, 8), (1, 3, 4), (1, 3, 4)),
    ),
    "broadcast_gelu": (flag_gems.gelu_and_mul, lambda x, y: F.gelu(x) * y, lambda: leaves((3, 8), (8,))),
    "clamped_silu": (
        lambda x, y: flag_gems.silu_and_mul_with_clamp(x, y, 0.5),
        lambda x, y: F.silu(x.clamp(max=0.5)) * y.clamp(-0.5, 0.5),
        lambda: leaves((3, 8), (3, 8)),
    ),
    "geglu": (flag_gems.geglu, lambda x: F.gelu(x[:, :4], approximate="tanh") * x[:, 4:], lambda: leaves((3, 8))),
    "cross_entropy": (flag_gems.cross_entropy_loss, F.cross_entropy, lambda: [*leaves((2, 9, 3)), labels(9, 2, 3)]),
    "probabilities": (
        lambda x, q, w: flag_gems.cross_entropy_loss(x, q, w, "none", label_smoothing=0.2),
        lambda x, q, w: F.cross_entropy(x, q, w, reduction="none", label_smoothing=0.2),
        lambda: [*leaves((2, 9, 3), (2, 9, 3)), t(9).abs()],
    ),
    "linear_cross_entropy": (
        lambda x, w, b, y: flag_gems.fused_linear_cross_entropy(x, w, y, b, chunk_size=4),
        lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b).mT, y),
        lambda: [*leaves((2, 3, 8), (11, 8), (11,)), labels(11, 2, 3)],
    ),
    "token_losses": (
        lambda x, w, y: flag_gems.fused_linear_cross_entropy(x, w, y, reduction="none", softcap=2.0),
        lambda x, w, y: F.cross_entropy((F.linear(x, w).mT / 2).tanh() * 2, y, reduction="none"),
        lambda: [*leaves((2, 3, 8), (11, 8)), labels(11, 2, 3)],
    ),
    "experts": (flag_gems.moe_experts, lambda *args: moe_reference.experts(*args, None, None, False)[0], mixture),
}


def with_gradients(fn, arguments):
    results = tensors_in(fn(*arguments))
    torch.manual_seed(1)
    grads = [torch.randn(each.shape, device=each.device) for each in results]
    return [*results, *torch.autograd.grad(results, [each for each in arguments if each.requires_grad], grads)]


def assert_agree(ours, theirs, tolerance=1e-5):
    for a, b in zip(ours, theirs, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert (a - b).norm() <= tolerance * b.norm()


@pytest.fixture(autouse=True)
def seeded():
    load_kernels()  # some tests call `torch.ops.flag_gems` before any public function
    torch.manual_seed(0)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    ours, eager, make = FUNCTIONS[name]
    arguments = make()
    expected = with_gradients(eager, arguments)
    assert_agree(with_gradients(ours, arguments), expected)
    with torch.no_grad():
        results = tensors_in(ours(*arguments))
    assert_agree(results, expected[: len(results)])


def test_everything_compiles_in_one_graph():
    arguments = {name: make() for name, (_, _, make) in FUNCTIONS.items()}
    flat = tensors_in(arguments)

    def run(*unused):
        return [FUNCTIONS[name][0](*arguments[name]) for name in FUNCTIONS]

    backend = "aot_eager" if flag_gems.device == "cpu" else "inductor"
    assert_agree(with_gradients(torch.compile(run, fullgraph=True, backend=backend), flat), with_gradients(run, flat))


OPS = {
    "norm": lambda: (*leaves((3, 8), (3, 8), (8,), (8,)), 1e-5, "layer"),
    "sum_and_norm": lambda: (*leaves((3, 8), (3, 8), (8,)), None, 1e-5, "llama"),
    "gated": lambda: (*leaves((3, 8), (3, 8)), "silu", None),
    "packed_gated": lambda: (*leaves((3, 8)), "relu"),
    "rotary": lambda: (*leaves((2, 4, 3, 8), (2, 2, 3, 8)), t(1, 3, 8), t(1, 3, 8), None, False, True, False),
    "cross_entropy": lambda: (*leaves((3, 8)), labels(8, 3), None, "mean", -100, 0.0, False),
    "linear_cross_entropy": lambda: (
        *(*leaves((3, 8), (9, 8)), None, labels(9, 3)),
        *(-100, 0.0, 1.0, None, None, [True, False, False, True], True),
    ),
    "experts": lambda: (*mixture(), None, None, False, *Gate()),
}


@pytest.mark.parametrize("name", OPS)
def test_opcheck(name):
    torch.library.opcheck(getattr(ops, name).default, OPS[name]())


@pytest.mark.parametrize("name", ["linear_cross_entropy", "cross_entropy", "experts"])
def test_autocast(name, device):
    ours, eager, make = FUNCTIONS[name]
    arguments = make()
    with torch.autocast(device, torch.bfloat16):
        results = with_gradients(ours, arguments)
    assert_agree(results, with_gradients(eager, arguments), 0.03)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["sum_and_norm", "rotary", "geglu", "cross_entropy", "linear_cross_entropy", "experts"]
)
def test_cuda_graph(name):
    ours, _, make = FUNCTIONS[name]
    arguments, graph = make(), torch.cuda.CUDAGraph()

    def step():
        total = sum(each.square().sum() for each in tensors_in(ours(*arguments)))
        return [total.detach(), *torch.autograd.grad(total, [each for each in arguments if each.requires_grad])]

    step()
    with torch.cuda.graph(graph):
        captured = step()
    with torch.no_grad():
        arguments[0].normal_()
    graph.replay()
    assert_agree(captured, step())


def test_float16_gradients_wait_for_the_loss_scale():
    x, w, y = t(4, 8).half() * 1e-3, t(2051, 8).half().requires_grad_(), t.indices(2051, 4)
    (ours,) = torch.autograd.grad(flag_gems.fused_linear_cross_entropy(x, w, y) * 2**14, w)
    (exact,) = torch.autograd.grad(F.cross_entropy(F.linear(x.float(), w.float()), y) * 2**14, w)
    rare = torch.ones(2051, dtype=torch.bool, device=y.device).index_fill(0, y, False)
    assert_agree([ours[rare].float()], [exact[rare].float()], 0.01)


@pytest.mark.parametrize("tokens, classes", [(8192, 128256), (2048, 32000), (10**6, 262144)])
def test_large_logits_are_never_whole(tokens, classes):
    assert 1024 <= chunks.chunk_rows(tokens, 2 * classes) <= tokens // 2


def test_an_expert_of_another_rank_adds_nothing():
    *operands, ids = mixture()
    elsewhere = ids == 1

    def eager(x, w1, w2, weights):
        return moe_reference.experts(x, w1, w2, weights * ~elsewhere, ids, None, None, False)[0]

    ours = with_gradients(lambda *args: flag_gems.moe_experts(*args, ids.masked_fill(elsewhere, 3)), operands)
    assert_agree(ours, with_gradients(eager, operands))


def penalised_gradients(fn, arguments):
    """The gradients of a gradient penalty."""
    inputs = [each for each in arguments if each.requires_grad]
    total = sum(each.sin().sum() for each in tensors_in(fn(*arguments)))
    penalty = sum(each.square().sum() for each in torch.autograd.grad(total, inputs, create_graph=True))
    return torch.autograd.grad(penalty, inputs)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "long_rows"])
def test_second_derivatives(name):
    ours, eager, make = FUNCTIONS[name]
    arguments = make()
    assert_agree(penalised_gradients(ours, arguments), penalised_gradients(eager, arguments), 1e-4)


def test_forward_mode_and_torch_func():
    x, y, tangent = t(2, 8), t(2, 8), t(2, 8)

    def derivatives(fn):
        with forward_ad.dual_level():
            forward = forward_ad.unpack_dual(fn(forward_ad.make_dual(x, tangent), y)).tangent
        return forward, torch.vmap(torch.func.grad(lambda x, y: fn(x, y).sum()))(x, y)

    assert_agree(derivatives(flag_gems.silu_and_mul), derivatives(lambda x, y: F.silu(x) * y))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_torch_func_grad(name):
    ours, eager, make = FUNCTIONS[name]
    arguments = [each.detach() for each in make()]

    def gradient(fn):
        return torch.func.grad(lambda *args: sum(each.sin().sum() for each in tensors_in(fn(*args))))(*arguments)

    assert_agree([gradient(ours)], [gradient(eager)], 1e-4)


def test_partial_rope_follows_transformers():
    q, cos, sin = (torch.tensor(each, device=t.device) for each in ([[[[1.0, 2, 3, 4]]]], [[[0.0, 0]]], [[[1.0, 1]]]))
    assert flag_gems.model_rotary_pos_emb(q, q, cos, sin)[0].flatten().tolist() == [-2, 1, 3, 4]
    assert flag_gems.model_rotary_pos_emb(q, q, cos, sin, per_pair=True)[0].flatten().tolist() == [-3, -4, 1, 2]


@pytest.mark.parametrize("value, n", [(100.1, 1000), (-1e9, 768), (1e37, 77), (100.1, norm.LONGEST_ROW + 1)])
def test_the_layer_norm_of_a_constant_row_is_zero(value, n):
    x, weight = t(2, n).fill_(value), t(n, grad=True)
    out = flag_gems.skip_layer_norm(x, torch.zeros_like(x), [n], weight, None)
    assert not out.any() and not torch.autograd.grad(out.sum(), weight)[0].any()


@pytest.mark.parametrize(
    "tokens, chunk_size, reduction",
    [(260, None, "mean"), (260, 4, "mean"), (260, 8, "none"), (64, None, "mean"), (33, None, "sum")],
)
def test_linear_loss_gradients_are_rounded_once(tokens, chunk_size, reduction):
    operands, target = (t(tokens, 32), t(40, 32) / 32, t(40) / 8), labels(40, tokens)

    def gradients(loss, dtype):
        x, w, b = (each.bfloat16().to(dtype).requires_grad_() for each in operands)
        return [each.double() for each in torch.autograd.grad(loss(x, w, b).sum() / 3, (x, w, b))]

    def eager(x, w, b):
        logits = F.linear(x, w, b)
        return F.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), target, reduction=reduction)

    def fused(x, w, b):
        return flag_gems.fused_linear_cross_entropy(x, w, target, b, reduction, chunk_size=chunk_size)

    results = gradients(fused, torch.bfloat16), gradients(eager, torch.bfloat16), gradients(eager, torch.float64)
    for ours, stock, exact in zip(*results):
        assert (ours - exact).norm() <= 1.5 * (stock - exact).norm()


def test_a_call_without_gradients_saves_nothing():
    assert flag_gems.silu_and_mul(t(8), t(8)).grad_fn is None
    with torch.inference_mode():
        flag_gems.fused_add_rms_norm(t(2, 8), t(2, 8), [8], t(8))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: flag_gems.add_rms_norm(t(2, 8), t(1, 8), [8], t(8)), "must be alike"),
        (lambda: flag_gems.model_rms_norm(t(2, 8), t(8), style="t5"), "style must be one of"),
        (lambda: flag_gems.gelu_and_mul(t(8), t(8), "fast"), "approximate must be"),
        (lambda: flag_gems.fused_add_rms_norm(*[t(2, 8)] * 2, [8], t(8)), "overlap"),
        (lambda: flag_gems.fused_linear_cross_entropy(t(2, 8), t(5, 7), t.indices(5, 2)), "does not fit"),
        (lambda: flag_gems.model_rotary_pos_emb(t(1, 1, 2, 8), t(1, 1, 2, 8), t(1, 2, 16), t(1, 2, 16)), "cos"),
    ],
)
def test_bad_calls_say_why(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call()


@pytest.mark.parametrize("busy", [[0], [6], [2, 5]])
def test_experts_that_nobody_chooses(busy):
    """Deep layers route like this: a few experts take every token, and the others' runs are empty."""
    operands = leaves((70, 16), (7, 16, 16), (7, 16, 8), (70, len(busy)))
    ids = torch.tensor(busy, device=flag_gems.device).expand(70, -1)
    ours = with_gradients(lambda *args: flag_gems.moe_experts(*args, ids), operands)
    assert_agree(ours, with_gradients(lambda *args: moe_reference.experts(*args, ids, None, None, False)[0], operands))


def test_a_tensor_on_another_device_is_named():
    (key,) = {"CPU", "CUDA"} - {flag_gems.device.upper()}
    with pytest.raises(NotImplementedError, match=f"gated was given {key.lower()} tensors, but flag_gems runs on"):
        ops.gated.default.redispatch(torch_private.keyset(key), t(8), t(8), "silu", None)
