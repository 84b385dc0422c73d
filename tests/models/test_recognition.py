"""A module gets a kernel for what it computes, and a look-alike keeps its own results."""

import copy
import pickle
import random
import subprocess
import sys

import handwritten as hand
import pytest
import torch
from torch import nn

import flag_gems
from flag_gems.models import recognised

pytestmark = pytest.mark.filterwarnings("ignore:.*no model kernel fits")
needs_script = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")


def ops_run():
    return {key.removeprefix("flag_gems::") for key in flag_gems.stats()}


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=flag_gems.device).to(dtype).requires_grad_()


def outcome(module, *args):
    torch.manual_seed(0)
    results = module(*args)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((each * torch.randn(each.shape, device=each.device)).sum() for each in results if each.requires_grad)
    leaves = [each for each in (*args, *module.parameters()) if getattr(each, "requires_grad", False)]
    return results, torch.autograd.grad(loss, leaves, allow_unused=True)


def compare(module, *args, tolerance=1e-4):
    """Returns the copy with kernels."""
    ours = flag_gems.apply_kernels(copy.deepcopy(module.to(flag_gems.device)))
    torch.testing.assert_close(outcome(ours, *args), outcome(module, *args), rtol=tolerance, atol=tolerance)
    return ours


@pytest.mark.parametrize("name", hand.NORMS)
def test_norms(name):
    forward = hand.NORMS[name]
    compare(hand.norm(forward), *[randn(2, 3, hand.WIDTH) for _ in range(forward.__code__.co_argcount - 1)])
    assert any("norm" in each for each in ops_run())


@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_norms_round_and_promote_as_they_did(name):
    module, x = hand.norm(hand.NORMS[name]).to(flag_gems.device), randn(4, hand.WIDTH, dtype=torch.bfloat16)
    expected = module(x)
    torch.testing.assert_close(flag_gems.apply_kernels(module)(x), expected)
    assert ops_run() == {"norm"}


@pytest.mark.parametrize("name", hand.MLPS)
def test_mlps(name):
    compare(hand.mlp(hand.MLPS[name]), randn(2, 3, hand.WIDTH))
    assert ops_run() & {"gated", "packed_gated"}


@pytest.mark.parametrize("name", [*hand.NOT_NORMS, *hand.NOT_MLPS])
def test_look_alikes_are_left_alone(name):
    module = hand.norm(hand.NOT_NORMS[name]) if name in hand.NOT_NORMS else hand.mlp(hand.NOT_MLPS[name])
    compare(module, randn(2, 3, hand.WIDTH), tolerance=0 if name in hand.NOT_NORMS else 1e-5)
    assert recognised(module) is None and not ops_run()


def test_a_weight_that_broadcasts_over_the_tokens():
    module = hand.norm(hand.NORMS["llama"])
    module.w = nn.Parameter(module.w[None].detach())
    compare(module, randn(2, 3, hand.WIDTH))


@pytest.mark.parametrize("name", hand.ROUTERS)
def test_routers(name):
    module = type("Router", (hand.Scores,), {"forward": hand.ROUTERS[name]})()
    compare(module, randn(9, hand.WIDTH))
    assert bool(ops_run()) == (name != "lowest")


def caller_of(function):
    """A module that calls it by a global name."""
    forward = (lambda self, *args: rotation(*args)).__code__  # noqa: F821
    return type("Attention", (nn.Module,), {"forward": type(function)(forward, {"rotation": function})})()


@pytest.mark.parametrize("name", ["by_positions", "by_sections", "partial_pairs", "complex_product", "backwards"])
def test_rotations(name, device):
    q, k = randn(2, 5, 3, 8).transpose(1, 2), randn(2, 1, 5, 8)
    cos, sin = torch.randn(2, 5, 8, device=device)
    args = {
        "by_positions": (q, k, cos, sin, torch.randint(5, (2, 5), device=device)),
        "by_sections": (q, k, *torch.randn(2, 3, 2, 5, 8, device=device), [2, 1, 1]),
        "partial_pairs": (q, cos[:, :4], sin[:, :4]),
        "complex_product": (randn(2, 5, 3, 8), torch.complex(cos, sin)[:, :4]),
        "backwards": (randn(2, 5, 5, 8), cos[None, :, None, :4], sin[None, :, None, :4]),
    }[name]
    module = caller_of(getattr(hand, name))
    ours = compare(module, *args)
    assert ops_run() & {"rotate", "rotary"}
    assert ours(*args)[0].is_contiguous() == module(*args)[0].is_contiguous()


@pytest.mark.parametrize("function", [hand.scaled_rope, hand.clamped_rope])
def test_look_alikes_of_rotations(function):
    ours = compare(caller_of(function), randn(2, 3, 5, 8), *torch.randn(2, 5, 8, device=flag_gems.device), tolerance=0)
    assert not ops_run() and flag_gems.kernel_report(ours)[0].reason


@pytest.mark.parametrize(("cls", "launches"), [(hand.InExpressions, 2), (hand.InStatements, 2), (hand.InAMethod, 1)])
def test_rotations_that_are_written_out(cls, launches):
    args = randn(2, 3, 5, hand.WIDTH), randn(2, 3, 5, hand.WIDTH)
    ours = compare(cls(), *args)
    flag_gems.reset_stats()
    expected = pickle.loads(pickle.dumps(ours))(*args)
    assert sum(each.triton for each in flag_gems.stats().values()) == launches
    torch.testing.assert_close(torch.compile(ours, fullgraph=True, backend="eager")(*args), expected)


def test_a_written_out_rotation_follows_its_methods_and_keeps_its_variables():
    args = randn(2, 3, 5, hand.WIDTH), randn(2, 3, 5, hand.WIDTH)
    compare(hand.KeepsAHalf(), *args, tolerance=0)
    stock = hand.InExpressions()
    ours = compare(stock, *args)
    ours.turned = stock.turned = torch.sin
    torch.testing.assert_close(ours(*args), stock(*args))


@needs_script
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_has_its_own_code_and_shares_its_weights():
    ours, x = (
        compare(nn.Sequential(hand.NewGELU(), nn.LayerNorm(hand.WIDTH)), randn(3, hand.WIDTH)),
        randn(3, hand.WIDTH),
    )
    scripted = torch.jit.script(ours)
    nn.init.normal_(next(ours.parameters()))
    torch.testing.assert_close(scripted(x), ours(x))


def test_a_gpt_written_by_hand(device):
    ours = compare(hand.GPT(), torch.randint(11, (2, 5), device=device))
    assert {"norm", "sum_and_norm", "rotate"} <= ops_run()
    assert recognised(ours.blocks[0].mlp[1]).name == "gelu_tanh"


def test_a_model_may_overwrite_the_input_of_a_norm():
    compare(hand.InPlaceBlock().bfloat16(), randn(3, hand.WIDTH, dtype=torch.bfloat16), tolerance=0.1)
    assert "norm_backward" in ops_run()


def test_a_flux_block(device):
    flux = pytest.importorskip("diffusers.models.transformers.transformer_flux")
    tables = tuple(torch.randn(2, 7, 8, device=device))
    compare(flux.FluxTransformerBlock(16, 2, 8), randn(2, 4, 16), randn(2, 3, 16), randn(2, 16), tables)
    assert flag_gems.stats()["flag_gems::norm"].triton >= 8 and "rotate" in ops_run()


@pytest.mark.parametrize("change", ["attribute", "forward", "helper", "dtype"])
def test_later_changes_are_followed(change, monkeypatch):
    stock, x = hand.norm(hand.NORMS["llama"]), randn(3, hand.WIDTH)
    ours = compare(stock, x)
    if change == "attribute":
        ours.eps = stock.eps = 0.4
    elif change == "forward":
        type(stock).forward = lambda self, x: 2 * x
    elif change == "helper":
        monkeypatch.setattr(hand, "rms", lambda x, eps: 3 * x)
    else:
        ours, stock = ours.double(), stock.double()
    torch.testing.assert_close(ours(x), stock(x))
    assert all(each.applied == (change == "dtype") for each in flag_gems.kernel_report(ours))


def test_a_parameter_that_is_added_later():
    module = hand.norm(lambda m, x: hand.rms(x, m.eps) + m.shift if hasattr(m, "shift") else hand.rms(x, m.eps))
    ours, x = compare(module, randn(3, hand.WIDTH)), randn(3, hand.WIDTH)
    assert ops_run()
    ours.shift = module.shift = nn.Parameter(randn(hand.WIDTH))
    torch.testing.assert_close(ours(x), module(x))


def test_a_branch_on_autocast(device):
    module = hand.norm(lambda m, x: hand.rms(x, m.eps) * 2 if torch.is_autocast_enabled(device) else hand.rms(x, m.eps))
    with torch.autocast(device):
        compare(module, randn(3, hand.WIDTH))


def test_applying_changes_no_weight_and_no_random_state(device):
    model = nn.ModuleList([hand.GPT(), hand.norm(hand.NOT_NORMS["noise"]), hand.mlp(hand.MLPS["scaled"])]).to(device)

    def state():
        return copy.deepcopy(model.state_dict()), torch.get_rng_state(), random.getstate()[1]

    before = state()
    flag_gems.apply_kernels(model)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


class HasNoWidth(nn.Linear):
    """As PEFT's wrapper of a norm."""

    def __init__(self):
        super().__init__(hand.WIDTH, hand.WIDTH)
        self.in_features = None


class RaisesKeyError(nn.Module):
    """As the models of diffusers."""

    def __getattr__(self, name):
        return {}[name] if name == "tanh" else super().__getattr__(name)

    def forward(self, x):
        return x.tanh()


class HasABrokenProperty(nn.Tanh):
    in_features = property(lambda self: 1 / 0)


class HasAFinaliser(nn.Tanh):
    finalised = []

    def __init__(self):
        super().__init__()
        self.is_built = True

    def __del__(self):
        self.finalised.append(hasattr(self, "is_built"))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "make",
    [
        HasNoWidth,
        RaisesKeyError,
        HasABrokenProperty,
        HasAFinaliser,
        pytest.param(lambda: nn.LazyLinear(hand.WIDTH), id="lazy"),
        pytest.param(lambda: torch.jit.script(nn.LayerNorm(hand.WIDTH)), id="scripted", marks=needs_script),
    ],
)
def test_an_unusual_module_keeps_its_own_code(make, device):
    mlp = hand.mlp(hand.MLPS["up first"])
    mlp.a, x = make(), randn(3, hand.WIDTH)
    model = flag_gems.apply_kernels(nn.Sequential(mlp, make(), hand.norm(hand.NORMS["llama"])).to(device))
    flag_gems.reset_stats()
    ours, raised = model(x), [each for each in flag_gems.kernel_report(model) if "raised" in str(each.reason)]
    assert "norm" in ops_run() and bool(raised) == (make is HasABrokenProperty)
    torch.testing.assert_close(ours, flag_gems.remove_kernels(model)(x))
    assert all(HasAFinaliser.finalised)


def test_the_report_is_a_table(device):
    norms = [hand.norm(hand.NORMS["llama"]) for _ in range(3)]
    model = nn.Sequential(*norms, hand.norm(hand.NOT_NORMS["clamp"])).to(device)
    assert str(flag_gems.kernel_report(flag_gems.apply_kernels(model))).splitlines() == [
        "Kernel   Class    Modules  Applied",
        "RMSNORM  RMSNorm        3  yes",
        "RMSNORM  RMSNorm        1  no: it uses clamp",
    ]
    with pytest.raises(ValueError, match=r"cannot exclude 'norm'.*'rmsnorm', 'swiglu'"):
        flag_gems.apply_kernels(model, exclude=["norm"])


def test_a_strict_export_loads_after_the_import(tmp_path, device):
    model, x = nn.Sequential(hand.norm(hand.NORMS["llama"]), hand.mlp(hand.MLPS["up first"])), randn(3, hand.WIDTH)
    expected = model.to(device)(x).detach()
    torch.export.save(torch.export.export(flag_gems.apply_kernels(model), (x,), strict=True), tmp_path / "model.pt2")
    torch.save((x, expected), tmp_path / "data.pt")
    code = """if True:
        import flag_gems, torch
        x, expected = torch.load("data.pt")
        torch.testing.assert_close(torch.export.load("model.pt2").module()(x), expected)
        assert len(flag_gems.stats()) == 2
    """
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
