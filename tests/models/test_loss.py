"""The loss kernel: any model's loss is fused, and its logits are stock's whenever somebody reads them."""

import copy
import gc
import pickle
import weakref

import pytest
import tiny
import torch
import torch.nn.functional as F
from tiny import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import flag_gems
from flag_gems import KernelType
from flag_gems.models.loss import lazy, source

OTHERS = [each for each in KernelType if each is not KernelType.LOSS]


@pytest.fixture(autouse=True)
def computed(monkeypatch):
    """Grows by one each time that logits are computed."""
    calls, replay = [], lazy.replay
    monkeypatch.setattr(lazy, "replay", lambda *args: calls.append(1) or replay(*args))
    return calls


def twins(eager):
    return flag_gems.apply_kernels(copy.deepcopy(eager.to(flag_gems.device)), exclude=OTHERS), eager


def pair(family="llama", **changes):
    return twins(tiny.make(family, num_hidden_layers=1, **changes))


def is_fused():
    return "linear_cross_entropy" in tiny.ops_run()


def assert_same(models, use, tolerance=2e-5):
    """The value and the gradients of `use(model)`."""

    def run(model):
        model.zero_grad()
        torch.manual_seed(0)
        value = use(model)
        value.sum().backward()
        return {"value": value, **{name: p.grad for name, p in model.named_parameters() if p.grad is not None}}

    tiny.assert_agree(*map(run, models), tolerance)


def seq2seq(kind, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=tiny.VOCABULARY, d_model=16, **sizes)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    getattr(model, "final_logits_bias", torch.zeros(1)).normal_()
    return model


def masked_lm():
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=tiny.VOCABULARY, **sizes))
    nn.init.normal_(model.get_output_embeddings().bias)
    return model


class Handwritten(nn.Module):
    def __init__(self, loss=lambda logits, y: F.cross_entropy(logits.view(-1, logits.size(-1)), y.view(-1))):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.out, self.loss = nn.Embedding(tiny.VOCABULARY, 8), nn.Linear(8, tiny.VOCABULARY), loss

    def forward(self, tokens, targets=None):
        logits = self.out(self.embedding(tokens))
        return logits, None if targets is None else self.loss(logits, targets)


def step(model):
    return model(tiny.batch()["input_ids"], tiny.batch()["labels"])


MODELS = {
    "softcap": lambda: tiny.make("gemma2", num_hidden_layers=1),
    "multiplied": lambda: tiny.make("cohere", num_hidden_layers=1, logit_scale=0.25),
    "divided": lambda: tiny.make("granite", num_hidden_layers=1, logits_scaling=3.0),
    "bias": lambda: tiny.make("phi", num_hidden_layers=1),
    "auxiliary loss": lambda: tiny.make("mixtral", num_hidden_layers=1),
    "t5": lambda: seq2seq("t5", d_ff=16, d_kv=8, num_layers=1, num_heads=2, decoder_start_token_id=0),
    "bart": lambda: seq2seq("bart", encoder_layers=1, decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8),
    "masked": masked_lm,
}


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_is_fused_and_the_logits_are_there(name, computed):
    models = twins(MODELS[name]())
    assert_same(models, lambda model: model(**tiny.batch()).loss)
    assert is_fused() and not computed

    def with_z_loss(model):
        outputs = model(**tiny.batch())
        return outputs.loss + outputs.logits.logsumexp(-1).square().mean()

    assert_same(models, with_z_loss)


def test_a_vision_language_model(device, computed):
    tokens = torch.tensor([[2, *[tiny.VOCABULARY - 1] * 4, 5, 9]], device=device)
    is_image = tokens == tiny.VOCABULARY - 1
    inputs = dict(input_ids=tokens, labels=tokens.masked_fill(is_image, -100), token_type_ids=is_image.long())
    inputs.update(pixel_values=torch.randn(1, 3, 8, 8, device=device), num_items_in_batch=5)
    assert_same(twins(tiny.make_multimodal()), lambda model: model(**inputs).loss)
    assert is_fused() and not computed


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


def entropy(logits, y, **options):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten(), **options)


def overwritten(logits, y):
    earlier = logits * 2
    logits[..., 0].fill_(-5.0)
    return entropy(logits, y) + entropy(earlier, y)


LOSSES = {  # and whether it does without the logits
    "shifted": (lambda x, y: entropy(x[:, :-1].contiguous(), y[:, 1:]), True),
    "classes second": (lambda x, y: F.cross_entropy(x.mT, y, reduction="none", label_smoothing=0.1), True),
    "time first": (lambda x, y: entropy(x.transpose(0, 1), y.t(), reduction="sum"), True),
    "last token": (lambda x, y: F.cross_entropy(x[:, -1], y[:, -1]), True),
    "padded vocabulary": (lambda x, y: entropy(x[..., :60], y.clamp(max=59)), True),
    "temperature after a cap": (lambda x, y: entropy(-3 * (x * 0.5).tanh() / 0.7, y), True),
    "in part detached": (lambda x, y: entropy(x, y) * entropy(x.data, y), True),
    "later classes": (lambda x, y: entropy(x[..., 3:], y.clamp(max=59)), False),
    "two caps": (lambda x, y: entropy(x.tanh().tanh(), y), False),
    "class weights": (lambda x, y: entropy(x, y, weight=torch.arange(67.0, device=y.device)), False),
    "clamped": (lambda x, y: entropy(x.clamp(max=0.5), y), False),
    "a custom gradient": (lambda x, y: entropy(Reversed.apply(x), y), False),
    "overwritten": (overwritten, False),
    "reshaped in place": (lambda x, y: F.cross_entropy((x * 2).transpose_(1, 2), y), True),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_handwritten_loss(name, computed):
    loss, fuses = LOSSES[name]
    assert_same(twins(Handwritten(loss)), lambda model: step(model)[1])
    assert fuses == (is_fused() and not computed)


READS = {
    "index": lambda x: x[0, 1:3, ::2],
    "numpy": lambda x: torch.from_numpy(x.detach().cpu().numpy()),
    "list": lambda x: torch.tensor(x.tolist()),
    "text": lambda x: torch.tensor([*repr(x).partition("]]]")[0].encode()]),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)).detach(),
    "pointer": lambda x: torch.tensor(x.data_ptr() > 0),
    "concatenation": lambda x: torch.cat([x, x]),
    "half": lambda x: x.half(),
    "chunks": lambda x: x.chunk(2)[1],
    "in place": lambda x: x.mul_(2).add_(x),
    "fused op": lambda x: flag_gems.silu_and_mul(x, x),
    "compiled": lambda x: torch.compile(lambda x: x.float().logsumexp(-1), backend="eager")(x),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_read_gives_stocks_values(mode, computed):
    models = twins(Handwritten())
    with mode():
        torch.testing.assert_close(*[step(model.eval())[1] for model in models])
        assert is_fused() and not computed
        for name, read in READS.items():
            ours, eager = (read(step(model)[0]) for model in models)
            assert ours.stride() == eager.stride() and torch.equal(ours, eager), name
        logits = [step(model)[0] for model in models]
    for other in (torch.enable_grad, torch.inference_mode):
        with other():
            assert torch.equal(*[each[0].reshape(-1).float().neg() for each in logits])


def test_outputs_keep_their_places_and_generation_is_untouched():
    models = pair()
    for options in ({}, dict(return_dict=False)):
        assert_same(models, lambda model: model(**tiny.batch(), **options)[1])  # noqa: B023
    assert_same(models, lambda model: model(**tiny.batch(), logits_to_keep=6).loss)
    assert type(models[0](tiny.batch()["input_ids"]).logits) is torch.Tensor
    assert type(models[0].lm_head) is nn.Linear and not models[0].lm_head._forward_hooks


class Checkpointed(Handwritten):
    def forward(self, tokens, targets):
        return None, checkpoint(lambda x: entropy(self.out(x), targets), self.embedding(tokens), use_reentrant=False)


def test_a_checkpoint_inside_the_model_or_round_it():
    assert_same(twins(Checkpointed()), lambda model: step(model)[1])
    assert_same(twins(Handwritten()), lambda model: checkpoint(step, model, use_reentrant=False)[1])
    assert is_fused()


def test_evaluation_that_leaves_gradients_on():
    models = [model.eval() for model in pair()]
    assert_same(models, lambda model: model(**tiny.batch()).loss)
    assert "linear_cross_entropy_backward" in tiny.ops_run()


def test_the_gradient_of_the_logits_can_be_watched():
    def retained(model):
        logits, loss = step(model)
        logits.retain_grad()
        loss.backward(retain_graph=True)
        return logits.grad.square().sum() + loss

    def hooked(model):
        logits, loss = step(model)
        logits.argmax()
        logits.register_hook(lambda grad: grad * 3)
        return loss

    def penalised(model):
        logits, loss = step(model)
        return torch.autograd.grad(loss, logits, create_graph=True)[0].square()

    def asked(model):
        logits, loss = step(model)
        loss.backward(inputs=[logits], retain_graph=True)
        return logits.grad.square().sum() + loss

    for use in (asked, retained, hooked, penalised):
        assert_same(twins(Handwritten()), use)


@pytest.mark.parametrize("fused", [False, True])
def test_logits_read_after_a_step_are_those_of_the_forward_pass(fused):
    def accuracy(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.5, fused=fused)
        logits, loss = step(model)
        loss.backward()
        optimizer.step()
        return logits.softmax(-1), entropy(logits * 2, tiny.batch()["labels"])

    torch.testing.assert_close(*map(accuracy, twins(Handwritten())))


@pytest.mark.parametrize("length", [3, 6])  # the logits are smaller than the weight, or larger
def test_logits_of_an_evaluation_outlive_training(length):
    ours, eager = twins(Handwritten())
    tokens, optimizer = tiny.batch(length=length)["input_ids"], torch.optim.SGD(ours.parameters(), lr=0.5)
    with torch.no_grad():
        kept = [ours(tokens, tokens)[0] for _ in range(3)]
    for _ in range(2):
        step(ours)[1].backward()
        optimizer.step()
    copies = {values.weight.data_ptr() for each in kept if (values := each.contents.source.values)}
    assert len(copies) == (length == 6)
    assert all(torch.equal(each, eager(tokens)[0]) for each in kept)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_step_that_leaves_the_layer_alone_copies_nothing(is_frozen, device):
    ours, eager = twins(Handwritten())
    ours.out.requires_grad_(not is_frozen)
    with torch.autocast(device, torch.bfloat16):
        logits = step(ours)[0]
        torch.optim.SGD((ours if is_frozen else eager).parameters()).step()
        step(ours)
        assert logits.contents.source.values.weight.data_ptr() == ours.out.weight.data_ptr()
        assert torch.equal(logits, step(eager)[0])


def test_logits_under_autocast_have_stocks_gradients(device):
    def use(model):
        with torch.autocast(device, torch.bfloat16):
            return step(model)[0].float().square()

    assert_same(twins(Handwritten()), use, 1e-2)


CHANGES = {
    "in place": lambda model: model.out.weight.detach().mul_(2),
    "one element of data": lambda model: model.out.weight.data[5, 3].add_(1e-6),
    "loading": lambda model: model.load_state_dict({k: -v for k, v in model.state_dict().items()}),
    "a step and a call": lambda model: (torch.optim.SGD(model.parameters()).step(), step(model)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_logits_that_can_no_longer_be_computed_say_so(name):
    ours, eager = twins(Handwritten())
    logits, kept = step(ours)[0], step(ours)[0].detach()
    CHANGES[name](ours)
    for read in (torch.argmax, lambda x: entropy(x, tiny.batch()["labels"])):
        with pytest.raises(RuntimeError, match="weights have changed"):
            read(logits)
    assert torch.equal(kept, step(eager)[0])


def test_a_loss_that_is_kept_keeps_nothing_else():
    gc.disable()
    try:
        outputs = pair("gemma2")[0](**tiny.batch())
        operands, loss = weakref.ref(outputs.logits.contents.source), outputs.loss
        del outputs
        loss.backward()
        assert operands() is None
    finally:
        gc.enable()


def test_an_error_in_the_layer_leaves_nothing_behind():
    ours, _ = twins(Handwritten())
    ours.out.weight = nn.Parameter(ours.out.weight[:, 1:])
    with pytest.raises(RuntimeError, match="shapes"):
        step(ours)
    assert not torch.overrides.has_torch_function([ours.out.weight]) and not ours.out._forward_pre_hooks


def test_a_resized_vocabulary_and_a_hook_on_the_layer():
    models = pair()
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(72, mean_resizing=False)
        model.lm_head.register_forward_hook(lambda module, args, output: output * 1.5)
    assert_same(models, lambda model: model(**tiny.batch()).loss)
    assert is_fused()


@pytest.mark.parametrize("options", [dict(modules_to_save=["lm_head"]), {}])
def test_peft(options, computed):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False, **options)
        return peft.get_peft_model(model, config)

    assert_same([*map(adapt, pair(tie_word_embeddings=False))], lambda model: model(**tiny.batch()).loss)
    assert is_fused() and not computed


def test_a_wrapper_that_computes_the_loss_of_a_transformers_model(computed):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny.make(num_hidden_layers=1)

        def forward(self, tokens, labels):
            return entropy(self.inner(tokens).logits, labels)

    assert_same(twins(Wrapper()), step)
    assert is_fused() and not computed


def test_an_offloaded_layer(device, computed):
    accelerate = pytest.importorskip("accelerate")
    eager = tiny.make(num_hidden_layers=1, tie_word_embeddings=False)
    ours = flag_gems.apply_kernels(accelerate.cpu_offload(copy.deepcopy(eager), torch.device(device)), exclude=OTHERS)
    with torch.no_grad():
        outputs = [model(**tiny.batch()) for model in (ours, eager)]
    assert is_fused() and not computed and ours.lm_head.weight.is_meta
    torch.testing.assert_close(*[(each.loss, each.logits) for each in outputs])


def test_trainer_in_mixed_precision_computes_only_the_logits_that_it_uses(tmp_path, computed):
    pytest.importorskip("accelerate")
    rows = [{name: each[row].cpu() for name, each in tiny.batch().items()} for row in range(2)]
    options = dict(max_steps=2, bf16=True, optim="sgd", save_strategy="no", use_cpu=flag_gems.device == "cpu")
    arguments = transformers.TrainingArguments(tmp_path, dataloader_pin_memory=False, **options)
    trainers = [transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows) for model in pair()]
    losses = [[each.train().training_loss, each.evaluate()["eval_loss"]] for each in trainers]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3) and is_fused()
    assert not computed and not source._ALIVE
    torch.testing.assert_close(*[each.predict(rows).predictions for each in trainers], rtol=0.02, atol=0.02)


def test_compiled_whole_and_in_part(computed):
    models = pair()
    models[0].model.compile(backend="eager")
    assert_same(models, lambda model: model(**tiny.batch(), use_cache=False).loss)
    assert is_fused() and not computed
    models = pair()
    models[0].compile(backend="aot_eager")
    flag_gems.reset_stats()
    assert_same(models, lambda model: model(**tiny.batch(), use_cache=False).loss)
    assert is_fused() and not computed
    assert_same(models, lambda model: model(**tiny.batch(), use_cache=False).logits)
    torch.compiler.reset()
    models[0].compile(fullgraph=True, backend="eager")
    assert_same(models, lambda model: model(**tiny.batch(), use_cache=False).logits)


@pytest.mark.gpu
def test_logits_follow_a_cuda_graphs_replays():
    (ours, eager), graph, tokens = twins(Handwritten()), torch.cuda.CUDAGraph(), tiny.batch()["input_ids"]
    with torch.no_grad():
        eager(tokens, tokens)
        with torch.cuda.graph(graph):
            captured = ours(tokens, tokens)
        for seed in (1, 2):
            tokens.copy_(tiny.batch(seed)["input_ids"])
            graph.replay()
            torch.testing.assert_close(captured, eager(tokens, tokens))
