"""PEFT's LoRA layers with the kernel and without."""

import copy
import functools
import pickle

import pytest
import tiny
import torch
from torch import nn
from torch.utils import checkpoint

import flag_gems
from flag_gems import KernelType
from flag_gems.runtime.backend import get_backend_state

peft = pytest.importorskip("peft")

NO_ATTENTION_OR_LOSS = {KernelType.FLASH_ATTENTION, KernelType.ROPE, KernelType.LOSS}  # they are slow to interpret


def config(**options):
    return peft.LoraConfig(**dict(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False) | options)


def adapt(model, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, config(**options))


def pair(family="qwen2", dtype=torch.float32, **options):
    eager = adapt(tiny.make(family, dtype, num_hidden_layers=1), **options)
    return flag_gems.apply_kernels(copy.deepcopy(eager), exclude=NO_ATTENTION_OR_LOSS), eager


def layers(dtype=torch.float32, **options):
    """Two adapted linear layers, with the kernel and without."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 8, bias=False)).to(flag_gems.device, dtype)
    eager = adapt(model, **dict(target_modules=["0", "2"]) | options)
    return flag_gems.apply_kernels(copy.deepcopy(eager)), eager


def sample(dtype=torch.float32):
    return torch.randn(2, 5, 24, generator=torch.Generator().manual_seed(1)).to(flag_gems.device, dtype)


def step(model, x=None, run=None):
    torch.manual_seed(2)
    model.zero_grad()
    x = (sample() if x is None else x).clone().requires_grad_()
    y = (model if run is None else run)(x)
    y.float().square().sum().backward()
    trained = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return dict(y=y.detach(), x=x.grad, **trained)


def model_step(model):
    torch.manual_seed(2)
    return tiny.gradients(model, **tiny.batch(), use_cache=False)


def calls(name):
    counts = flag_gems.stats().get(f"flag_gems::lora_{name}")
    return counts.triton if counts else 0


@pytest.fixture(params=["expand", "matmul"])
def writer(request, monkeypatch):
    """The op that writes a bfloat16 result. The heuristics choose `matmul` only for large layers."""
    monkeypatch.setitem(get_backend_state().tuning.forced, "lora_matmul", dict(FUSES=request.param == "matmul"))
    return request.param


@pytest.mark.parametrize("kernels_first", [False, True])
def test_projections_share_their_input(kernels_first):
    model = tiny.make("qwen2", num_hidden_layers=1)
    eager, apply = adapt(copy.deepcopy(model)), functools.partial(flag_gems.apply_kernels, exclude=NO_ATTENTION_OR_LOSS)
    ours = adapt(apply(model)) if kernels_first else apply(adapt(model))
    tiny.assert_agree(model_step(ours), model_step(eager))
    assert calls("shrink") == 2 * 4 and calls("weight_gradients") == 2 * 4
    assert calls("expand") == 2 * 4 - 1  # the embeddings are frozen
    assert [each.applied for each in flag_gems.kernel_report(ours) if each.kernel is KernelType.LORA] == [True] * 7


@pytest.mark.parametrize(
    "family, options",
    [
        ("qwen2", dict(target_modules=["q_proj", "v_proj", "up_proj"], bias="all", lora_dropout=0.3)),
        ("qwen2", dict(rank_pattern=dict(k_proj=2), alpha_pattern=dict(up_proj=1), use_rslora=True)),
        ("llama", dict(target_modules=["down_proj"])),
        ("llama", dict(r=24, rank_pattern=dict(o_proj=2), lora_dropout=0.3)),
        ("phi3", dict(lora_dropout=0.3)),
    ],
)
def test_mixed_groups_and_dropout(family, options):
    ours, eager = pair(family, **options)
    tiny.assert_agree(model_step(ours), model_step(eager))
    assert calls("weight_gradients")


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_draws_the_same_masks_again(is_reentrant):
    ours, eager = pair(lora_dropout=0.3)
    ours.gradient_checkpointing_enable(dict(use_reentrant=is_reentrant))
    ours.enable_input_require_grads()
    tiny.assert_agree(model_step(ours), model_step(eager))
    assert calls("shrink") == 3 * 4
    assert calls("expand") == 3 * 4 - (not is_reentrant)  # nothing needs the last layer's result again


def test_selective_checkpointing():
    ours, eager = layers()
    saves_all = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    run = functools.partial(checkpoint.checkpoint, ours, use_reentrant=False, context_fn=saves_all)
    tiny.assert_agree(step(ours, run=run), step(eager))


@pytest.mark.parametrize(
    "base, adapter, autocast",
    [
        (torch.bfloat16, torch.float32, None),
        (torch.bfloat16, torch.bfloat16, None),
        (torch.bfloat16, torch.float32, torch.bfloat16),
        (torch.float32, torch.float32, torch.bfloat16),
        (torch.float16, torch.float32, None),
        (torch.float32, torch.float32, torch.float16),
    ],
)
def test_half_types_are_as_close_to_float64_as_stock(base, adapter, autocast, writer):
    ours, eager = layers(base)
    for model in (ours, eager):
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data.to(adapter) if "lora" in name else parameter.data
    exact = step(copy.deepcopy(eager).double(), sample(base).double())
    in_autocast = torch.autocast(flag_gems.device, autocast, enabled=bool(autocast))
    results, expected = (step(each, sample(base), in_autocast(each)) for each in (ours, eager))
    assert calls(writer if torch.bfloat16 in (base, autocast) else "expand") == (0 if autocast is torch.float16 else 4)
    for name, value in exact.items():
        assert results[name].dtype is expected[name].dtype
        assert (results[name] - value).norm() <= 1.5 * (expected[name] - value).norm(), name


@pytest.mark.parametrize(
    "dtype, rank, dropout, tolerance",
    [(torch.float32, 20, 0.3, 2e-5), (torch.float16, 20, 0, 4e-3), (torch.bfloat16, 72, 0, 0.03)],
)
@pytest.mark.parametrize("has_hook", [False, True])
def test_a_high_rank_takes_ordinary_matmuls(dtype, rank, dropout, tolerance, has_hook, writer):
    models = [each.to(dtype) for each in layers(r=rank, lora_dropout=dropout)]
    for model in models if has_hook else ():
        model.base_model.model[0].base_layer.register_forward_hook(lambda *args: None)
    results = [step(model, sample(dtype)) for model in models]
    assert results[0]["y"].dtype is dtype and not calls("shrink")
    tiny.assert_agree(*results, tolerance)
    assert "Gems" in models[0](sample(dtype)).grad_fn.name()


def test_a_new_adapter_changes_no_bit(writer):
    """DPO's log-ratios start at exactly 0."""
    ours, _ = layers(torch.bfloat16, init_lora_weights=True)
    with ours.disable_adapter():
        expected = ours(sample(torch.bfloat16))
    assert not calls(writer)
    assert torch.equal(ours(sample(torch.bfloat16)), expected) and calls(writer) == 2


@pytest.mark.parametrize("writer", ["matmul"], indirect=True)
@pytest.mark.parametrize(
    "options, matmuls", [({}, 7 + 3), (dict(target_modules=["q_proj", "v_proj", "up_proj"], lora_dropout=0.3), 3)]
)
def test_groups_in_the_base_layers_matmul(writer, options, matmuls):
    """The input's gradient is one matmul for a group, unless dropout masks the adapters' part of it."""
    ours, eager = pair(dtype=torch.bfloat16, **options)
    tiny.assert_agree(model_step(ours), model_step(eager), tolerance=0.05)
    assert calls("matmul") == matmuls


def test_peft_keeps_control_of_its_adapters(tmp_path):
    models = layers()

    def assert_same_after(change, is_fused):
        for model in models:
            torch.manual_seed(3)
            change(model)
        flag_gems.reset_stats()
        tiny.assert_agree(*map(step, models))
        assert bool(calls("expand")) == is_fused

    assert_same_after(lambda model: model.add_adapter("other", config(r=3, target_modules=["2"])), True)
    assert_same_after(lambda model: model.set_adapter("other"), True)
    assert_same_after(lambda model: model.base_model.model[2].set_scale("other", 0.3), True)
    assert_same_after(lambda model: model.merge_adapter(), False)
    assert_same_after(lambda model: model.unmerge_adapter(), True)
    assert_same_after(lambda model: model.base_model.set_adapter(["default", "other"]), True)  # the first layer has one
    assert_same_after(lambda model: model.add_adapter("dora", config(use_dora=True, target_modules=["0"])), True)
    assert_same_after(lambda model: model.set_adapter("dora"), False)
    assert_same_after(lambda model: model.set_adapter("default"), True)
    mixed = [model.eval()(sample(), adapter_names=["other", "__base__"]) for model in models]
    torch.testing.assert_close(*mixed)
    models[0].save_pretrained(tmp_path, selected_adapters=["default"])
    torch.testing.assert_close(
        peft.load_peft_weights(tmp_path, flag_gems.device), peft.get_peft_model_state_dict(models[1])
    )
    merged, expected = (model.merge_and_unload() for model in models)
    assert [*map(type, merged)] == [*map(type, expected)]
    torch.testing.assert_close(merged.state_dict(), expected.state_dict())


@pytest.mark.parametrize("options", [dict(use_dora=True), dict(lora_bias=True, target_modules=["0"])])
def test_variants_keep_their_own_code(options):
    with pytest.warns(UserWarning, match="no model kernel fits"):
        ours, eager = layers(**options)
    tiny.assert_agree(step(ours), step(eager))
    assert all("DoRA" in each.reason for each in flag_gems.kernel_report(ours)) and not calls("shrink")


@pytest.mark.parametrize("part", ["", "base_layer", "lora_A.default", "lora_B.default", "lora_dropout.default"])
def test_hooks_run(part):
    models = pair()
    for model in models:
        layer = model.base_model.model.model.layers[0].mlp.up_proj
        layer.get_submodule(part).register_forward_hook(lambda module, args, output: output * 1.5)
    tiny.assert_agree(*map(model_step, models))


def test_a_trained_base_a_frozen_factor_and_a_write_to_the_result():
    models = layers()
    for model in models:
        model.base_model.model[0].base_layer.requires_grad_()
        model.base_model.model[2].lora_A.requires_grad_(False)
    tiny.assert_agree(*[step(model, run=lambda x, model=model: model(x).relu_()) for model in models])
    assert calls("weight_gradients") == 3


def penalty(model, x):
    return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]


def test_second_derivative():
    tiny.assert_agree(*[step(model, run=functools.partial(penalty, model)) for model in layers(lora_dropout=0.3)])


@pytest.mark.parametrize(
    "writer, dtype, rank",
    [("expand", torch.float32, 4), ("expand", torch.float32, 20), ("matmul", torch.bfloat16, 4)],
    indirect=["writer"],
)
def test_batched_gradients(writer, dtype, rank):
    results = []
    for model in layers(dtype, r=rank):
        x = sample(dtype).requires_grad_()
        y, inputs = model(x), [x, *(each for each in model.parameters() if each.requires_grad)]
        grad = functools.partial(torch.autograd.grad, y, inputs, retain_graph=True)
        vectors = torch.stack([y.detach(), y.detach().cos()])
        results.append([grad(vectors, is_grads_batched=True), torch.vmap(grad)(vectors)])
    torch.testing.assert_close(*results, **dict(atol=0.1, rtol=0.05) if dtype is torch.bfloat16 else {})


def test_odd_inputs():
    models = layers(lora_dropout=0.3)
    for x in (sample().transpose(0, 1), sample()[0, 0], sample()[:0]):
        tiny.assert_agree(*[step(model, x) for model in models])
    for x in (sample()[..., :20], sample(torch.bfloat16)):
        with pytest.raises(RuntimeError, match="mat1 and mat2|dtype"):
            models[0](x)
    with torch.inference_mode():
        torch.testing.assert_close(*[model.eval()(sample()) for model in models])


def test_copying_compiling_and_removing():
    ours, eager = layers()
    for duplicate in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        tiny.assert_agree(step(duplicate), step(eager))
    assert calls("expand") == 8
    tiny.assert_agree(step(ours, run=torch.compile(ours, backend="aot_eager", fullgraph=True)), step(eager))
    again = adapt(flag_gems.remove_kernels(ours).unload(), target_modules=["0"])
    step(again)
    assert calls("expand") == 8


def test_an_excluded_kernel_stays_off_for_later_adapters():
    model = tiny.make(num_hidden_layers=1)
    model_step(adapt(flag_gems.apply_kernels(model, exclude={KernelType.LORA, *NO_ATTENTION_OR_LOSS})))
    assert not calls("shrink")


@pytest.mark.parametrize("bits", [4, 8])
def test_a_base_that_bitsandbytes_has_quantised(bits, tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny.make(num_hidden_layers=1, hidden_size=64, intermediate_size=64).save_pretrained(tmp_path)
    options = dict(quantization_config=tiny.transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}))
    load = functools.partial(tiny.transformers.AutoModelForCausalLM.from_pretrained, device_map=flag_gems.device)
    ours = flag_gems.apply_kernels(load(tmp_path, **options), exclude=set(KernelType) - {KernelType.LORA})
    models = [adapt(each, lora_dropout=0.3).train() for each in (ours, load(tmp_path, **options))]
    tiny.assert_agree(*map(model_step, models), tolerance=0.02)  # 8-bit activations turn roundings into steps
    assert calls("weight_gradients") == 2 * 7


def test_a_base_that_runs_its_own_code():
    models = layers(lora_dropout=0.3)
    for model in models:
        model.base_model.model[0].base_layer.register_forward_hook(lambda module, args, output: output.exp())
        model.base_model.model[2].base_layer.register_forward_hook(lambda module, args, output: output[:1])
    tiny.assert_agree(*map(step, models))
    assert calls("weight_gradients") == 2
    tiny.assert_agree(*[step(model, run=functools.partial(penalty, model)) for model in models])


class Overwrites(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(24, 24) for _ in range(3))

    def forward(self, x):
        x = x * 2
        x += self.first(x)
        y = self.second(x) * self.third(x)
        x += y
        return x


@pytest.mark.filterwarnings("ignore:.*no model kernel fits")
@pytest.mark.parametrize("adapts_first", [False, True])
def test_an_adapters_input_may_be_overwritten(adapts_first):
    """PEFT keeps a float32 copy of it."""
    model, names = Overwrites().to(flag_gems.device, torch.bfloat16), dict(target_modules=["first", "third"])
    eager, x = adapt(copy.deepcopy(model), **names), sample(torch.bfloat16)
    ours = flag_gems.apply_kernels(adapt(model, **names) if adapts_first else model)
    tiny.assert_agree(step(ours if adapts_first else adapt(ours, **names), x), step(eager, x), 0.03)
    assert calls("shrink")
