"""Experts get a kernel for what they compute, however they are written, and look-alikes keep their own results."""

import copy

import catalog
import pytest
import tiny
import torch
import torch.nn.functional as F
from test_recognition import compare, randn
from torch import nn

import flag_gems
from flag_gems.models import recognised

pytestmark = pytest.mark.filterwarnings("ignore:.*no model kernel fits")
COUNT, HIDDEN, INNER = 4, 16, 24
GPT_OSS = dict(num_local_experts=4, num_experts_per_tok=2, sliding_window=3, intermediate_size=32)


def swiglu(both):
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


def clamped(both):
    gate, up = both[..., ::2].clamp(max=2), both[..., 1::2].clamp(-2, 2)
    return gate * torch.sigmoid(1.5 * gate) * (up - 0.5)


def half_clamped(both):
    gate, up = both.chunk(2, -1)
    return gate * gate.clamp(max=900).sigmoid() * up.clamp(-900, 900)


class Looped(nn.Module):
    def __init__(self, gate=swiglu, keep=lambda expert, rows: rows):
        super().__init__()
        self.gate, self.keep = gate, keep
        self.first = nn.Parameter(torch.randn(COUNT, HIDDEN, 2 * INNER) / 4)
        self.second = nn.Parameter(torch.randn(COUNT, INNER, HIDDEN) / 4)
        self.shift = nn.Parameter(torch.randn(COUNT, HIDDEN))

    def forward(self, x, weights, ids):
        out = torch.zeros_like(x)
        for expert in range(len(self.first)):
            rows, places = torch.where(ids == expert)
            rows, places = self.keep(expert, rows), self.keep(expert, places)
            if rows.numel() > 0:
                y = self.gate(x[rows] @ self.first[expert]) @ self.second[expert] + self.shift[expert]
                out.index_add_(0, rows, y * weights[rows, places, None])
        return out


class PassesTheRestOn(Looped):
    def forward(self, x, weights, ids):
        return super().forward(x, weights, ids) + x * (weights * (ids > COUNT)).sum(1, keepdim=True)


class MutesTheLast(Looped):
    def forward(self, x, weights, ids):
        weights = weights.flatten().clone()
        weights[1000:] = 0
        return super().forward(x, weights.view(ids.shape), ids)


class SkipsSmallWeights(Looped):
    def forward(self, x, weights, ids):
        return super().forward(x, weights * (weights.abs() > 1e-30), ids)


NOT_EXPERTS = {
    "a capacity": lambda: Looped(keep=lambda expert, rows: rows[:1000]),
    "a capacity by a test": lambda: Looped(keep=lambda expert, rows: rows if rows.shape[0] < 1000 else rows * 0),
    "early tokens only": lambda: Looped(keep=lambda expert, rows: rows[rows < 1000]),
    "one expert differs": lambda: Looped(keep=lambda expert, rows: rows.flip(0) * (expert < COUNT - 1)),
    "one clamp": lambda: Looped(lambda both: swiglu(both.clamp(max=500))),
    "a clamp inside the sigmoid": lambda: Looped(half_clamped),
    "a scale": lambda: Looped(lambda both: swiglu(both) * 1.001),
    "more experts": PassesTheRestOn,
    "late tokens muted": MutesTheLast,
    "small weights": SkipsSmallWeights,
}


def routed(tokens=7):
    return randn(tokens, HIDDEN), randn(tokens, 2), randn(tokens, COUNT + 2).topk(2).indices


@pytest.mark.parametrize("gate", [swiglu, clamped, lambda both: both.chunk(2, 1)[0] * both.chunk(2, 1)[1].relu()])
def test_experts_in_a_loop(gate):
    compare(Looped(gate), *routed())
    assert tiny.ops_run() == {"experts", "experts_backward"}


class Overwrites(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = Looped()

    def forward(self, x, weights, ids):
        x = x * 2
        x += self.experts(x, weights, ids)
        return x


def test_the_experts_input_may_be_overwritten():
    compare(Overwrites(), *routed())
    assert "experts_backward" in tiny.ops_run()


def test_a_loop_over_the_experts_compiles_without_a_break():
    module, inputs = Looped(clamped).to(flag_gems.device), routed()
    ours = torch.compile(flag_gems.apply_kernels(copy.deepcopy(module)), backend="eager", fullgraph=True)
    torch.testing.assert_close(ours(*inputs), module(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", NOT_EXPERTS)
def test_look_alikes_are_left_alone(name):
    module = NOT_EXPERTS[name]()
    compare(module, *routed(), tolerance=1e-6)
    assert recognised(module) is None and not tiny.ops_run()


@pytest.mark.parametrize(
    "kind, ops",
    [
        ("llama4_text", {"experts_backward"}),
        ("jetmoe", {"grouped_linear_backward"}),
        ("longcat_flash", {"experts_backward"}),
        ("nemotron_h", {"experts_backward"}),
        ("deepseek_v4", {"experts_backward", "grouped_topk"}),
    ],
)
def test_the_experts_of_transformers(kind, ops):
    model = catalog.make(kind)
    blocks = [each for each in model.modules() if {"router", "gate"} & {*dict(each.named_children())}]
    block = next(each for each in blocks[::-1] if not hasattr(each, "reduce"))  # that is JetMoE's attention
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.2)
    compare(block, randn(2, 3, model.config.hidden_size))
    assert ops <= tiny.ops_run()


def test_experts_that_declare_an_unknown_step_are_left_alone(monkeypatch):
    model = tiny.make("gpt_oss", num_hidden_layers=1, **GPT_OSS)
    model.model.layers[0].mlp.experts.has_cube = True
    monkeypatch.setattr("transformers.integrations.moe.use_experts_implementation", lambda has_cube=False: None)
    assert "it declares has_cube" in [each.reason for each in flag_gems.kernel_report(model)]


def test_llama4_with_a_hook_on_its_experts_or_other_scores():
    block = next(each for each in catalog.make("llama4_text").modules() if hasattr(each, "shared_expert"))
    ours, x = flag_gems.apply_kernels(copy.deepcopy(block)), randn(1, 3, block.hidden_dim)
    with ours.experts.register_forward_hook(lambda *args: None):
        ours(x)
    ours.router.forward = lambda x: (x[:, : block.num_experts].sigmoid(),) * 2
    ours(x)
    assert "experts" not in tiny.ops_run()


def test_llama4_keeps_a_call_of_its_experts_own(monkeypatch):
    block = next(each for each in catalog.make("llama4_text").modules() if hasattr(each, "shared_expert"))
    ours, x = flag_gems.apply_kernels(copy.deepcopy(block)), randn(1, 3, block.hidden_dim)
    monkeypatch.setattr(type(block.experts), "__call__", lambda self, x: 2 * nn.Module.__call__(self, x))
    torch.testing.assert_close(ours(x), block(x))


def test_a_gate_at_its_limit_has_stocks_gradient(device):
    """Releases of PyTorch differ there."""
    gate, up = (torch.tensor([[2.0, 1, 1, 3]], device=device).roll(shift).requires_grad_() for shift in (0, 1))
    results = flag_gems.silu_and_mul_with_clamp(gate, up, 2), F.silu(gate.clamp(max=2)) * up.clamp(-2, 2)
    torch.testing.assert_close(*[torch.autograd.grad(each.sum(), (gate, up)) for each in results])
    assert flag_gems.stats()["flag_gems::gated_backward"].triton


def test_rounded_scores_choose_as_they_did():
    router = next(each for each in catalog.make("deepseek_v4").modules() if hasattr(each, "e_score_correction_bias"))
    router.weight = nn.Parameter(randn(*router.weight.shape, dtype=torch.bfloat16).detach() / 64)
    router.e_score_correction_bias.normal_(std=1e-4)
    x = randn(64, router.weight.shape[1], dtype=torch.bfloat16)
    expected = router(x)[2].sort().values
    assert torch.equal(flag_gems.apply_kernels(router)(x)[2].sort().values, expected)
    assert tiny.ops_run() == {"grouped_topk"}


def test_gpt_oss_trains_on_fused_attention_and_experts():
    ours, eager = tiny.pair("gpt_oss", initializer_range=0.5, **GPT_OSS)  # large enough to reach the limit
    tiny.assert_agree(*[tiny.gradients(each, **tiny.batch()) for each in (ours, eager)], 2e-4)
    assert {"experts_backward", "_attention_backward", "topk_softmax"} <= tiny.ops_run()
    for model in (ours, eager):
        model.model.layers[0].mlp.experts.limit = 0.5
    torch.testing.assert_close(ours(**tiny.batch()).loss, eager(**tiny.batch()).loss)


def test_mxfp4_experts_are_loaded_as_stored(tmp_path):
    from safetensors.torch import load_file, save_file

    from flag_gems.integrations.mxfp4 import keep_mxfp4

    model = tiny.make("gpt_oss", num_hidden_layers=1, **GPT_OSS).cpu()
    state = {name: each.clone() for name, each in model.state_dict().items()}
    for name in [each for each in state if each.endswith("_proj")]:
        count, k, n = state.pop(name).shape
        state[f"{name}_blocks"] = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
        state[f"{name}_scales"] = torch.randint(122, 128, (count, n, k // 32), dtype=torch.uint8)
        state[f"{name}_bias"].normal_()
    model.config.quantization_config = dict(quant_method="mxfp4", modules_to_not_convert=["lm_head"])
    model.config.save_pretrained(tmp_path)
    save_file(state, tmp_path / "model.safetensors")

    def load(**options):
        return type(model).from_pretrained(tmp_path, dtype=torch.float32, **options).to(flag_gems.device)

    with keep_mxfp4():
        ours, eager = load(), load(quantization_config=tiny.transformers.Mxfp4Config(dequantize=True))
    tokens, eager = tiny.batch()["input_ids"][:1], eager.float()
    logits = ours(tokens).logits
    torch.testing.assert_close(logits, eager(tokens).logits, rtol=1e-4, atol=1e-4)
    with pytest.raises(NotImplementedError, match="no backward"):
        logits.sum().backward()
    options = dict(max_new_tokens=3, do_sample=False)
    assert torch.equal(flag_gems.apply_kernels(ours).generate(tokens, **options), eager.generate(tokens, **options))
    assert {"weight_only_experts", "decode_linear"} <= tiny.ops_run()
    assert not [each for each in flag_gems.kernel_report(ours) if "mlp" in each.module and not each.applied]
    ours.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(load_file(tmp_path / "again/model.safetensors"), state)
