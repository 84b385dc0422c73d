"""Matmuls with the gated activation or the softmax's statistics in their epilogues, as models and losses use them."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint

import flag_gems
from flag_gems.fused.loss import linear_cross_entropy
from flag_gems.models import fused_mlp
from flag_gems.runtime.backend import get_backend_state

# The second size gives each of a GPU's programs several tiles, and ends inside one.
SIZES = pytest.mark.parametrize(
    "tokens, hidden, width", [(20, 24, 136), pytest.param(2500, 520, 5000, marks=pytest.mark.gpu)]
)


@pytest.fixture(autouse=True)
def at_every_size(monkeypatch):
    monkeypatch.setitem(get_backend_state().tuning.forced, "matmul_epilogue", dict(FUSES=True))
    flag_gems.reset_stats()


def calls(name):
    return sum(each.triton for key, each in flag_gems.stats().items() if key.endswith(name))


def error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


def assert_as_close_as_stock(ours, stock, exact, slack=1.25):
    for position, (a, b, c) in enumerate(zip(ours, stock, exact, strict=True)):
        assert error(a, c) <= slack * error(b, c) + 1e-5, position


class MLP(nn.Module):
    def __init__(self, hidden, width, activation=F.silu):
        super().__init__()
        self.gate, self.up = nn.Linear(hidden, width, bias=False), nn.Linear(hidden, width, bias=False)
        self.down, self.activation = nn.Linear(width, hidden, bias=False), activation

    def forward(self, x):
        return self.down(self.activation(self.gate(x)) * self.up(x))


class PackedMLP(nn.Module):
    def __init__(self, hidden, width):
        super().__init__()
        self.both, self.down = nn.Linear(hidden, 2 * width, bias=False), nn.Linear(width, hidden, bias=False)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.down(F.gelu(gate, approximate="tanh") * up)


def results(module, x):
    x = x.to(next(module.parameters()).dtype).requires_grad_()
    y = module(x)
    wanted = [x, *[each for each in module.parameters() if each.requires_grad]]
    return y, *torch.autograd.grad(y, wanted, x.detach().flip(-1))


def steps_of(node):
    return {node.name()}.union(*[steps_of(each) for each, _ in node.next_functions if each])


def three_ways(module, x, run=results):
    """Fused, stock and in float64."""
    stock, exact = run(module, x), run(copy.deepcopy(module).double(), x)
    return run(flag_gems.apply_kernels(module), x), stock, exact


def random(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


@SIZES
@pytest.mark.parametrize("kind", [MLP, PackedMLP])
def test_an_mlp_is_as_accurate_as_stock(kind, tokens, hidden, width, device):
    torch.manual_seed(0)
    module = kind(hidden, width).to(device, torch.bfloat16)
    assert_as_close_as_stock(*three_ways(module, random(device, 2, tokens // 2, hidden) * 3))
    assert calls("gated_linear") == calls("gated_linear_backward") == 1


class Layer(nn.Module):
    """A decoder layer, with a product of the projections in place of attention."""

    def __init__(self, hidden, width, bias=False):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(hidden, each, bias=bias) for each in (hidden, 8, hidden))
        self.first, self.second, self.mlp = nn.RMSNorm(hidden, 1e-5), nn.RMSNorm(hidden, 1e-5), MLP(hidden, width)

    def forward(self, x):
        residual = x
        x = self.first(x)
        q = self.q(x)
        k = self.k(x)
        v = self.v(x)
        x = residual + q * k.repeat_interleave(q.shape[-1] // 8, -1) * v
        residual = x
        x = self.second(x)
        x = self.mlp(x)
        x = residual + x
        return x


@SIZES
@pytest.mark.parametrize("bias", [False, True])
def test_a_layer_merges_its_projections_and_residual_adds(bias, tokens, hidden, width, device):
    torch.manual_seed(0)
    module = Layer(hidden, width, bias).to(device, torch.bfloat16)
    outcomes = three_ways(module, random(device, 2, tokens // 2, hidden))
    assert_as_close_as_stock(*[[y, dx, torch.cat([each.flatten() for each in rest])] for y, dx, *rest in outcomes])
    assert calls("merged_linear") == (not bias) and calls("summed_matmul") == 3
    assert "GemsNormAndInputBackward" in steps_of(module(random(device, 2, hidden).requires_grad_()).grad_fn)


def test_a_layer_has_second_derivatives_and_calls_hooks(device):
    def run(module, x):
        x = x.to(module.q.weight.dtype).requires_grad_()
        (slope,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().mean(), [x, *module.parameters()])

    torch.manual_seed(0)
    module, x, seen = Layer(16, 24).to(device), random(device, 5, 16, dtype=torch.float32), []
    ours, _, exact = three_ways(module, x, run)
    torch.testing.assert_close(ours, exact, check_dtype=False, atol=1e-4, rtol=1e-3)
    expected = module(x)
    for each in (module.first, module.mlp):
        each.register_forward_hook(lambda *args: seen.append(args[2]))
    torch.testing.assert_close(module(x), expected)
    assert len(seen) == 2


@pytest.mark.parametrize("activation", [F.silu, F.gelu, F.relu])
def test_gates_of_zero_and_far_below_keep_their_gradients(activation, device):
    torch.manual_seed(0)
    module, x = MLP(16, 24, activation).to(device), random(device, 9, 16, dtype=torch.float32).abs()
    module.gate.weight.data[:8], module.gate.weight.data[8:16], x[0] = 0, -torch.arange(8.0)[:, None] * 2, 0
    ours, _, exact = three_ways(module, x)
    torch.testing.assert_close(ours, exact, check_dtype=False, atol=1e-5, rtol=1e-4)
    assert calls("gated_linear") == 1


def test_frozen_weights_second_derivatives_and_checkpointing(device):
    def run(module, x):
        x = x.to(module.up.weight.dtype).requires_grad_()
        y = torch.utils.checkpoint.checkpoint(module, x, use_reentrant=False)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, module.up.weight, module.down.weight])

    torch.manual_seed(0)
    module = MLP(16, 24).to(device)
    module.gate.requires_grad_(False)
    ours, _, exact = three_ways(module, random(device, 5, 16, dtype=torch.float32), run)
    torch.testing.assert_close(ours, exact, check_dtype=False, atol=1e-5, rtol=1e-4)
    assert calls("gated_linear")


def test_batched_gradients(device):
    def run(module, x):
        x = x.to(module.q.weight.dtype).requires_grad_()
        return torch.autograd.grad(module(x), x, torch.stack([x, x.flip(0)]).detach(), is_grads_batched=True)

    ours, _, exact = three_ways(Layer(16, 24).to(device), random(device, 5, 16, dtype=torch.float32), run)
    torch.testing.assert_close(ours, exact, check_dtype=False, atol=1e-4, rtol=1e-3)


def test_float32_weights_under_autocast(device):
    def run(module, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            y = module(x := x.to(module.q.weight.dtype).requires_grad_())
        dx, *others = torch.autograd.grad(y, [x, *module.parameters()], x.detach().flip(-1))
        return y, dx, torch.cat([each.flatten() for each in others])

    torch.manual_seed(0)
    ours, stock, exact = three_ways(Layer(24, 136).to(device), random(device, 2, 10, 24), run)
    assert_as_close_as_stock(ours, stock, exact)
    assert [each.dtype for each in ours] == [each.dtype for each in stock]
    assert calls("gated_linear") == calls("merged_linear") == 1


def test_a_hooked_projection_takes_the_unfused_path(device):
    module, seen = flag_gems.apply_kernels(MLP(16, 24).to(device)), []
    module.up.register_forward_hook(lambda *args: seen.append(args[2]))
    module(random(device, 5, 16, dtype=torch.float32))
    assert len(seen) == 1 and not calls("gated_linear")


class IgnoresKeys(Layer):
    def forward(self, x):
        q = self.q(x)
        k = self.k(x)
        v = self.v(x)
        return q * v + k.detach().sum()


def test_an_unused_projection_gets_no_gradient(device):
    def run(module, x):
        x = x.to(module.q.weight.dtype).requires_grad_()
        return torch.autograd.grad(module(x).sum(), [x, *module.parameters()], allow_unused=True)

    ours, stock, _ = three_ways(IgnoresKeys(16, 24).to(device), random(device, 5, 16), run)
    torch.testing.assert_close(ours, stock)
    assert calls("merged_linear")


@pytest.mark.parametrize("name", ["first", "second", "mlp"])
def test_a_child_with_a_call_of_its_own_is_called(name, device):
    module = Layer(16, 24).to(device)
    child = getattr(module, name)

    class Doubled(type(child)):
        def __call__(self, x):
            return super().__call__(x) * 2

    child.__class__ = Doubled
    ours, stock, _ = three_ways(module, random(device, 5, 16))
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-3)


def test_selective_checkpointing_may_keep_the_down_projection(device, monkeypatch):
    def run(module, x):
        x = x.to(module.q.weight.dtype).requires_grad_()
        contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        y = checkpoint.checkpoint(module, x, use_reentrant=False, context_fn=contexts)
        return y, *torch.autograd.grad(y.square().sum(), x)

    monkeypatch.setattr(fused_mlp, "is_faster_fused", lambda name, *rest: name != "residual")
    ours, stock, _ = three_ways(Layer(16, 24).to(device), random(device, 5, 16), run)
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-3)
    assert calls("gated_linear")


class Overwrites(Layer):
    def forward(self, x):
        x = self.q(x)
        x += self.mlp(x)
        return x


def test_the_input_of_a_frozen_mlp_may_be_overwritten(device):
    module = Overwrites(16, 24).to(device).requires_grad_(False)
    ours, stock, _ = three_ways(module, random(device, 5, 16))
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-3)


def head(device, tokens, hidden, classes, spread=1.0):
    target = torch.arange(tokens, device=device) * 37 % classes
    target[1::5] = -100
    return random(device, tokens, hidden) * spread, random(device, classes, hidden) * hidden**-0.5, target


def token_losses(x, weight, target):
    logits = x @ weight.t()
    return F.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), target, reduction="none")


def with_gradients(loss, x, weight, target, frozen=False):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_(not frozen)
    value = loss(x, weight, target)
    return value, *torch.autograd.grad(value, [x, weight][: 2 - frozen], value.new_tensor(0.3).expand_as(value))


def assert_same_loss(fused, plain, x, weight, target, frozen=False):
    ours, stock = (with_gradients(each, x, weight, target, frozen) for each in (fused, plain))
    exact = with_gradients(plain, x.double(), weight.double(), target, frozen)
    torch.testing.assert_close(ours[0], stock[0], atol=0.02 * x.abs().max().item(), rtol=1e-3)
    assert_as_close_as_stock(ours[1:], stock[1:], exact[1:])
    assert calls("head_statistics")


@SIZES
@pytest.mark.parametrize("keeps, reduction", [(True, "mean"), (False, "mean"), (False, "none")])
def test_cross_entropy_is_as_accurate_as_stock(keeps, reduction, tokens, hidden, width, device, monkeypatch):
    def plain(x, weight, target):
        losses = token_losses(x, weight, target)
        return losses if reduction == "none" else losses.sum() / (target >= 0).sum()

    def fused(*operands):
        chunk_size = None if keeps else tokens * 3 // 5
        return flag_gems.fused_linear_cross_entropy(*operands, reduction=reduction, chunk_size=chunk_size)

    monkeypatch.setattr(linear_cross_entropy, "_can_keep_logits", lambda *_: True)
    assert_same_loss(fused, plain, *head(device, tokens, hidden, width))


@SIZES
@pytest.mark.parametrize("kept, frozen, spread", [(1, False, 1), (0.5, False, 25), (0, False, 1), (0, True, 25)])
def test_log_probs_are_as_accurate_as_stock(kept, frozen, spread, tokens, hidden, width, device):
    """With a spread of 25, most rows are shifted by their maxima, and some by their targets' logits."""

    def fused(*operands):
        return flag_gems.fused_linear_log_probs(*operands, kept_tokens=int(kept * tokens)).log_probs

    assert_same_loss(fused, lambda *each: -token_losses(*each), *head(device, tokens, hidden, width, spread), frozen)


@SIZES
def test_dpo_is_as_accurate_as_stock(tokens, hidden, width, device):
    x, weight, target = head(device, tokens, hidden, width)
    reference = -token_losses(x, weight, target).view(4, -1)

    def plain(x, weight, target):
        chosen, rejected = (-token_losses(x, weight, target).view(4, -1) - reference).sum(1).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    def fused(x, weight, target):
        operands = (x.view(4, -1, hidden), weight, target.view(4, -1), reference)
        return flag_gems.fused_linear_dpo_loss(*operands, chunk_size=tokens // 2).loss

    assert_same_loss(fused, plain, x, weight, target)


@SIZES
def test_statistics_do_not_depend_on_what_is_kept(tokens, hidden, width, device):
    x, weight, target = head(device, tokens, hidden, width)
    kept = flag_gems.fused_linear_log_probs(x, weight.requires_grad_(), target, kept_tokens=tokens // 2)
    with torch.no_grad():
        torch.testing.assert_close(flag_gems.fused_linear_log_probs(x, weight, target), kept, atol=0, rtol=0)


def test_the_mean_of_no_tokens_has_no_gradient(device):
    x, weight, target = head(device, 6, 16, 24)
    _, *gradients = with_gradients(flag_gems.fused_linear_cross_entropy, x, weight, torch.full_like(target, -100))
    assert not any(each.any() for each in gradients) and calls("head_statistics")
