"""What must keep working in a model with kernels, and what they must leave alone."""

import copy
import inspect
import os
import pickle
import subprocess
import sys

import pytest
import tiny
import torch
from tiny import transformers

import flag_gems
from flag_gems import KERNEL_REGISTRY, DeviceType, KernelType, MetaKernel

HERE = DeviceType(flag_gems.device)


def pair(family="llama", **changes):
    return tiny.pair(family, **{"num_hidden_layers": 1, **changes})


def assert_same_step(ours, eager, **inputs):
    inputs = {**tiny.batch(), **inputs}
    tiny.assert_agree(tiny.gradients(ours, **inputs), tiny.gradients(eager, **inputs))


def reasons(model):
    return {(each.module, each.kernel): each.reason for each in flag_gems.kernel_report(model) if each.reason}


def test_discovery_is_in_order():
    dense = [KernelType.FLASH_ATTENTION, KernelType.RMSNORM, KernelType.SWIGLU, KernelType.ROPE, KernelType.LOSS]
    assert [each.type for each in flag_gems.discover_kernels(tiny.make())] == [*dense, KernelType.GENERATION]
    sparse = [each.type for each in flag_gems.discover_kernels(tiny.make("qwen3_moe"))]
    assert sparse == [*dense[:4], KernelType.MOE, KernelType.LOSS, KernelType.GENERATION]
    assert flag_gems.discover_kernels(tiny.make().to("meta")) == []
    with pytest.warns(UserWarning, match="no model kernel fits"):
        flag_gems.apply_kernels(torch.nn.Linear(2, 2))


def test_only_the_instance_changes_and_removal_is_exact():
    ours, eager = pair()
    eager(**tiny.batch())
    assert not tiny.ops_run()
    assert repr(ours) == repr(eager) and inspect.signature(ours.forward) == inspect.signature(eager.forward)
    assert flag_gems.remove_kernels(flag_gems.apply_kernels(ours)) is ours
    for a, b in zip(ours.modules(), eager.modules(), strict=True):
        assert type(a) is type(b) and vars(a).keys() == vars(b).keys()


def test_saving_and_copying(tmp_path):
    ours, eager = pair()
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(flag_gems.device)
    assert type(loaded) is type(eager) and loaded.config.architectures == ["LlamaForCausalLM"]
    torch.testing.assert_close(loaded.state_dict(), eager.state_dict(), rtol=0, atol=0)
    for duplicate in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert all(each.applied for each in flag_gems.kernel_report(duplicate))
    assert_same_step(duplicate, eager)


def test_a_pickled_model_runs_in_a_new_process(tmp_path):
    """One of its modules stands for it, on a class that spares the process importing transformers."""
    module = flag_gems.apply_kernels(torch.nn.RMSNorm(8, 1e-6, device=flag_gems.device))
    torch.save(module, tmp_path / "norm.pt")
    code = "import sys, torch; m = torch.load(sys.argv[1], weights_only=False); m(m.weight[None])"
    code += "; import flag_gems; assert 'flag_gems::norm' in flag_gems.stats()"
    subprocess.run([sys.executable, "-c", code, tmp_path / "norm.pt"], check=True)


def test_a_batch_with_no_labels_has_no_gradients():
    inputs = tiny.batch()
    inputs["labels"].fill_(-100)
    torch.testing.assert_close(*[tiny.gradients(model, **inputs) for model in pair()], equal_nan=True)


def test_torch_func_takes_the_models_own_code():
    def gradients(model):
        step = torch.func.grad(lambda weights: torch.func.functional_call(model, weights, (), tiny.batch()).loss)
        return step(dict(model.named_parameters()))

    tiny.assert_agree(*map(gradients, pair(attn_implementation="eager")))


def test_only_the_backward_under_autocast(device):
    models = pair()
    for model in models:
        loss = model(**tiny.batch()).loss
        with torch.autocast(device, torch.bfloat16):
            loss.backward()
    tiny.assert_agree(*[{name: each.grad for name, each in model.named_parameters()} for model in models], 0.05)


@pytest.mark.parametrize("family, padded", [("llama", False), ("gemma2", True), ("qwen3_moe", True)])
def test_generate(family, padded):
    changes = dict(output_router_logits=False, mlp_only_layers=[]) if "moe" in family else {}
    inputs = {name: each if padded else each[:1] for name, each in tiny.batch(length=4).items() if name != "labels"}
    options = dict(max_new_tokens=3, do_sample=False, return_dict_in_generate=True, output_logits=True)
    models = pair(family, **changes)
    ours, eager = (model.eval().generate(**inputs, **options) for model in models)
    torch.testing.assert_close((ours.sequences, ours.logits), (eager.sequences, eager.logits), rtol=1e-4, atol=1e-4)
    assert {"_attention", "decode_attention"} & tiny.ops_run()


def test_eager_attention_returns_its_weights():
    ours, eager = (
        model.eval()(tiny.batch()["input_ids"], output_attentions=True)
        for model in pair("gemma2", attn_implementation="eager")
    )
    torch.testing.assert_close((ours.logits, ours.attentions), (eager.logits, eager.attentions), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    ours, eager = pair()
    ours.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    assert_same_step(ours, eager, use_cache=False)


def test_together_with_enable():
    ours, eager = pair()
    with flag_gems.use_gems():
        gradients = tiny.gradients(ours, **tiny.batch())
    tiny.assert_agree(gradients, tiny.gradients(eager, **tiny.batch()))


def test_compiles_in_one_graph():
    ours, eager = pair()
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_same_step(ours, eager, use_cache=False)
    assert {"sum_and_norm", "rotary", "gated"} <= tiny.ops_run()


def test_trainer_accumulates_gradients_by_token(tmp_path):
    pytest.importorskip("accelerate")
    rows = [{name: each[row].cpu() for name, each in tiny.batch().items()} for row in range(2)]
    options = dict(per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=1, learning_rate=0.1)
    options.update(optim="sgd", max_grad_norm=0, save_strategy="no", use_cpu=flag_gems.device == "cpu")
    models, arguments = pair(), transformers.TrainingArguments(tmp_path, dataloader_pin_memory=False, **options)
    losses = [transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss for model in models]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5) and "linear_cross_entropy" in tiny.ops_run()
    tiny.assert_agree(*[model.state_dict() for model in models])


@pytest.mark.parametrize("kernels_first, targets", [(True, ["q_proj", "down_proj", "lm_head"]), (False, ["up_proj"])])
def test_lora(kernels_first, targets):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))

    model = tiny.make("qwen2", num_hidden_layers=1)
    eager = adapt(copy.deepcopy(model))
    ours = adapt(flag_gems.apply_kernels(model)) if kernels_first else flag_gems.apply_kernels(adapt(model))
    assert_same_step(ours, eager)
    assert ("linear_cross_entropy" in tiny.ops_run()) == ("lm_head" not in targets)


def test_lora_on_the_experts():
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(0)
        targets = dict(target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
        return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))

    assert_same_step(*map(adapt, pair("qwen3_moe", mlp_only_layers=[])))
    assert "experts_backward" in tiny.ops_run()


def test_hooks_that_are_added_later_still_run():
    models = pair()
    for model in models:
        layer = model.model.layers[0]
        for module in (layer.post_attention_layernorm, layer.mlp.act_fn, layer.self_attn.k_proj, model.lm_head):
            module.register_forward_hook(lambda module, args, output: output * 1.5)
    assert_same_step(*models)
    assert reasons(models[0]).keys() == {("model.layers.0.mlp", KernelType.SWIGLU)}


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3"])
def test_a_hook_on_the_norm_of_the_heads_sees_the_models_own_layout(family):
    models = pair(family, layer_types=["full_attention"])
    for model in models:
        model.model.layers[0].self_attn.q_norm.register_forward_hook(lambda module, args, output: output.cumsum(1))
    assert_same_step(*models)


def test_removal_reaches_the_methods_that_accelerate_keeps(device):
    hooks = pytest.importorskip("accelerate.hooks")
    ours, eager = pair()
    hooks.attach_align_device_hook(ours, execution_device=device)
    assert_same_step(flag_gems.remove_kernels(ours), eager)
    assert not tiny.ops_run()


def test_a_model_with_offloaded_weights(tmp_path, device):
    pytest.importorskip("accelerate")
    eager = tiny.make(tie_word_embeddings=False).eval()
    eager.save_pretrained(tmp_path / "model")
    places = {"model.embed_tokens": device, "model.rotary_emb": device, "model.layers.0": device, "lm_head": device}
    places |= {"model.layers.1": "disk", "model.norm": "disk"}
    options = dict(device_map=places, offload_folder=tmp_path / "offload")
    ours = flag_gems.apply_kernels(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", **options))
    with torch.no_grad():
        torch.testing.assert_close(*[model(tiny.batch()["input_ids"]).logits for model in (ours, eager)])
    assert [flag_gems.stats()[f"flag_gems::{name}"].triton for name in ("gated", "rotary")] == [2, 2]
    assert sum(each.triton for name, each in flag_gems.stats().items() if "norm" in name) == 5


def test_quantised_linear_layers_keep_their_own_code():
    class Int8Linear(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.linear(x, self.weight.to(x.dtype) / 256, self.bias)

    eager = tiny.make(num_hidden_layers=1)
    for layer in eager.model.modules():
        if type(layer) is torch.nn.Linear:
            layer.__class__, layer.weight = Int8Linear, torch.nn.Parameter((layer.weight * 256).char(), False)
    assert_same_step(flag_gems.apply_kernels(copy.deepcopy(eager)), eager)
    assert {"gated", "rotary", "sum_and_norm"} <= tiny.ops_run()


def test_a_hidden_state_can_be_saved(tmp_path):
    hidden = pair()[0].model(tiny.batch()["input_ids"]).last_hidden_state
    torch.save(hidden, tmp_path / "hidden.pt")
    assert torch.equal(torch.load(tmp_path / "hidden.pt"), hidden)


def test_an_experts_implementation_of_ones_own_is_left_alone(monkeypatch):
    from transformers.integrations.moe import ExpertsInterface

    monkeypatch.setitem(ExpertsInterface._global_mapping, "doubling", lambda experts, x, ids, weights: 2 * x)
    models = pair("mixtral")
    for model in models:
        model.set_experts_implementation("doubling")
    torch.testing.assert_close(*[model(**tiny.batch()).loss for model in models])
    assert "experts_implementation" in reasons(models[0])["model.layers.0.mlp.experts", KernelType.MOE]


def test_gemma3_with_its_vision_tower(device):
    eager = tiny.make_multimodal()
    ours = flag_gems.apply_kernels(copy.deepcopy(eager))
    tokens = torch.tensor([[2, *[tiny.VOCABULARY - 1] * 4, 5, 9]], device=device)
    is_image = tokens == tiny.VOCABULARY - 1
    inputs = dict(input_ids=tokens, labels=tokens.masked_fill(is_image, -100), token_type_ids=is_image.long())
    image = torch.randn(1, 3, 8, 8, device=device)
    assert_same_step(ours, eager, **inputs, attention_mask=None, pixel_values=image, num_items_in_batch=5)
    assert tiny.ops_run() and ours(**inputs, pixel_values=image).logits is not None


def test_unknown_maths_is_left_alone(monkeypatch):
    model = tiny.make(hidden_act="mish", num_hidden_layers=1)
    layer, home = model.model.layers[0], inspect.getmodule(type(model))

    class ShiftedRMSNorm(home.LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x) + 1

    layer.input_layernorm.__class__ = ShiftedRMSNorm
    model.model.norm.requires_grad_(False).forward = torch.tanh
    model.loss_function = lambda logits, **unused: logits.square().mean()
    monkeypatch.setattr(home, "rotate_half", lambda x: x)
    ours = flag_gems.apply_kernels(copy.deepcopy(model))
    assert_same_step(ours, model)
    found = " ".join(reasons(ours).values())
    for reason in ("none of the norms", "replaced its forward", "uses mish"):
        assert reason in found


def test_a_kernel_of_ones_own():
    class Identity(MetaKernel):
        @classmethod
        def apply(cls, model):
            model.model.norm.forward = lambda x: x
            return model

    model, built_in = tiny.make(), KERNEL_REGISTRY.get_kernel(KernelType.RMSNORM, HERE)
    Identity.register_kernel(KernelType.RMSNORM, DeviceType.TXDA)
    with pytest.raises(ValueError, match="is for txda, but the model is on"):
        flag_gems.apply_kernel(model, Identity)
    with pytest.raises(TypeError, match="subclass of MetaKernel"):
        flag_gems.apply_kernel(model, print)
    try:
        with pytest.warns(UserWarning, match="Identity replaces RMSNormKernel"):
            Identity.register_kernel(KernelType.RMSNORM, HERE)
        assert KERNEL_REGISTRY.get_kernel(KernelType.RMSNORM, HERE) is flag_gems.discover_kernels(model)[1] is Identity
        assert "forward" in vars(flag_gems.apply_kernels(model).model.norm)
        assert "forward" not in vars(flag_gems.remove_kernels(model).model.norm)
    finally:
        KERNEL_REGISTRY.unregister("model_kernel", "rmsnorm", "txda")
        with pytest.warns(UserWarning):
            built_in.register_kernel(KernelType.RMSNORM, HERE)


@pytest.mark.gpu
def test_a_training_step_in_a_cuda_graph():
    ours, eager = pair("qwen3_moe", num_hidden_layers=2, output_router_logits=False)
    tokens, graph = tiny.batch()["input_ids"], torch.cuda.CUDAGraph()
    inputs = dict(input_ids=tokens, labels=tokens, use_cache=False)
    tiny.gradients(ours, **inputs)
    with torch.cuda.graph(graph):
        captured = tiny.gradients(ours, **inputs)
    tokens.copy_(tiny.batch(1)["input_ids"])
    graph.replay()
    tiny.assert_agree(captured, tiny.gradients(eager, **inputs))


@pytest.mark.gpu
def test_a_model_that_moves_to_the_cpu_runs_eagerly():
    ours, eager = (model.cpu() for model in pair())
    assert_same_step(ours, eager, **{name: each.cpu() for name, each in tiny.batch().items()})


@pytest.mark.skipif("GEMS_TEST_PRETRAINED" not in os.environ, reason="set GEMS_TEST_PRETRAINED to a model's name")
def test_a_pretrained_model(device):
    name = os.environ["GEMS_TEST_PRETRAINED"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    inputs = tokenizer("The capital of France is", return_tensors="pt").to(device)
    options = dict(max_new_tokens=8, do_sample=False, return_dict_in_generate=True, output_logits=True)
    eager = model.generate(**inputs, **options)
    with torch.no_grad():
        text = dict(input_ids=eager.sequences, labels=eager.sequences)
        perplexities = [model(**text).loss.exp().item(), flag_gems.apply_kernels(model)(**text).loss.exp().item()]
    ours = model.generate(**inputs, **options)
    print(perplexities)
    assert perplexities[1] == pytest.approx(perplexities[0], rel=1e-4)
    print(tokenizer.decode(ours.sequences[0]), (torch.cat(ours.logits) - torch.cat(eager.logits)).abs().max())
    assert all(each.applied for each in flag_gems.kernel_report(model) if each.module)
    torch.testing.assert_close((ours.sequences, ours.logits), (eager.sequences, eager.logits), rtol=0, atol=1e-3)
