"""Whole Hugging Face models with random weights, and what is done with each."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import flag_gems
from flag_gems.benchmark import architectures

Step = Callable[[], torch.Tensor]
Batch = Callable[[Any], dict[str, Any]]

LLAMA_1B = dict(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
    max_position_embeddings=8192,
)
QWEN3_MOE = dict(  # four layers of Qwen3-30B-A3B
    vocab_size=151936,
    hidden_size=2048,
    moe_intermediate_size=768,
    num_hidden_layers=4,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
)
QWEN3_5 = dict(  # Qwen3.5-2B, whose layers are three of linear attention to one of full attention
    vocab_size=248320,
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=24,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=16,
    tie_word_embeddings=True,
)
MAMBA2 = dict(vocab_size=50288, hidden_size=768, num_hidden_layers=8, num_heads=24, n_groups=1)  # of Mamba2-130M's 24
WHISPER_SMALL = dict(
    d_model=768,
    **{
        f"{part}_{name}": value
        for part in ("encoder", "decoder")
        for name, value in dict(layers=12, attention_heads=12, ffn_dim=3072).items()
    },
)
T5_BASE = dict(d_model=768, d_ff=3072, num_layers=12, num_heads=12, decoder_start_token_id=0)
IMAGENET = dict(num_labels=1000)  # the configs' defaults are ResNet-50, ConvNeXt-T and ViT-B/16
MIXED_LENGTHS = [3001, 77, 512, 1900, 250, 4100, 33, 980, 1500, 640, 2222, 1169]  # 16,384 tokens
_PROMPT, _NEW_TOKENS = 128, 32


def hide_torchao() -> None:
    """From this process for good, so that `load_code` can import what its children would each have to."""
    sys.modules.setdefault("torchao", None)  # type: ignore[arg-type]


class Model(NamedTuple):
    kind: str
    head: str
    settings: dict[str, Any]
    dtype: torch.dtype = torch.bfloat16

    def load_code(self) -> None:
        """That is slow, so the parent does it once for all its children."""
        if not importlib.util.find_spec("torchao"):  # transformers imports it, and it starts CUDA before the fork
            self._import_code()

    def _import_code(self) -> None:
        """FLA is hidden, or stock would use it."""
        package = self.kind.removesuffix("_text")
        sys.modules.setdefault("fla", None)  # type: ignore[arg-type]
        try:
            importlib.import_module(f"transformers.models.{package}.modeling_{package}")
        finally:
            if sys.modules["fla"] is None:
                del sys.modules["fla"]
        getattr(importlib.import_module("transformers"), self.head)

    def build(self) -> Any:
        import transformers

        self._import_code()
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(self.kind, **self.settings)
        with torch.device(flag_gems.device):
            return getattr(transformers, self.head).from_config(config, dtype=self.dtype)


class FluxBlock(Model):
    def load_code(self) -> None:
        """Left to the child: after importing diffusers, a process cannot fork one that uses CUDA."""

    def build(self) -> Any:
        torch.manual_seed(0)
        with torch.device(flag_gems.device):
            return getattr(importlib.import_module(self.kind), self.head)(**self.settings).to(self.dtype)


def _integers(below: int, *shape: int) -> torch.Tensor:
    generator = torch.Generator(flag_gems.device).manual_seed(1)
    return torch.randint(below, shape, device=flag_gems.device, generator=generator)


def _text(model: Any, batch: int = 4, length: int = 2048) -> dict[str, Any]:
    tokens = _integers(model.config.vocab_size, batch, length)
    return dict(input_ids=tokens, labels=tokens, use_cache=False)


def _text_with_images(model: Any) -> dict[str, Any]:
    """Each row of 2,048 tokens has an image of 32 x 32 patches, which takes 256 of them."""
    config, tokens = model.config, _integers(100000, 4, 2048)
    tokens[:, 8], tokens[:, 9:265] = config.vision_start_token_id, config.image_token_id
    is_image, vision = tokens == config.image_token_id, config.vision_config
    patches = torch.randn(4 * 1024, 3 * vision.temporal_patch_size * vision.patch_size**2, device=flag_gems.device)
    images = dict(pixel_values=patches.to(model.dtype), image_grid_thw=tokens.new_tensor([[1, 32, 32]] * 4))
    labels = tokens.masked_fill(is_image, -100)
    return dict(input_ids=tokens, labels=labels, mm_token_type_ids=is_image.int(), use_cache=False, **images)


def _denoising(block: Any) -> Step:
    """Forward and backward, for the 4,096 tokens of a 1024 x 1024 image and 512 of text."""
    like = next(block.parameters())
    image, text, time = (like.new_empty(shape).normal_() for shape in ((1, 4096, 3072), (1, 512, 3072), (1, 3072)))
    angles = torch.rand(4608, 64, device=like.device).repeat_interleave(2, -1) * 6.28
    inputs = (image.requires_grad_(), text.requires_grad_(), time, (angles.cos(), angles.sin()))

    def step() -> torch.Tensor:
        results = block(*inputs)
        torch.autograd.grad(results, [image, text, *block.parameters()], [text.detach(), image.detach()])
        return results[1].detach()

    return step


def _rows(model: Any) -> dict[str, Any]:
    tokens = _integers(model.config.vocab_size, 16, 512)
    return dict(input_ids=tokens, labels=tokens, use_cache=False)


def _packed_row(lengths: list[int], model: Any) -> dict[str, Any]:
    positions = torch.cat([torch.arange(each, device=flag_gems.device) for each in lengths])[None]
    tokens = _integers(model.config.vocab_size, *positions.shape)
    labels = tokens.masked_fill(positions == 0, -100)
    return dict(input_ids=tokens, position_ids=positions, labels=labels, use_cache=False)


def _images(model: Any) -> dict[str, Any]:
    pixels = torch.randn(128, 3, 224, 224, device=flag_gems.device, dtype=model.dtype)
    return dict(pixel_values=pixels, labels=_integers(model.config.num_labels, len(pixels)))


def _speech(model: Any) -> dict[str, Any]:
    """Thirty seconds each."""
    spectra = torch.randn(16, model.config.num_mel_bins, 3000, device=flag_gems.device, dtype=model.dtype)
    return dict(input_features=spectra, labels=_integers(model.config.vocab_size, len(spectra), 128), use_cache=False)


def _translations(model: Any) -> dict[str, Any]:
    """The sources are padded to 512 tokens."""
    source, target = _integers(model.config.vocab_size, 16, 512 + 128).split([512, 128], 1)
    mask = torch.arange(512, device=flag_gems.device) < 512 - _integers(256, len(source), 1)
    return dict(input_ids=source.contiguous(), attention_mask=mask.long(), labels=target.contiguous(), use_cache=False)


def adamw(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def _sgd(model: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)


def train(model: Any, optimizer: torch.optim.Optimizer, batch: dict[str, Any]) -> torch.Tensor:
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def _training(batch: Batch, optimizer: Callable[[Any], Any] = adamw) -> Callable[[Any], Step]:
    return lambda model: functools.partial(train, model, optimizer(model), batch(model))


def _long_row_training(model: Any) -> Step:
    model.gradient_checkpointing_enable()
    return _training(functools.partial(_packed_row, MIXED_LENGTHS * 2))(model)


def _scaled_training(model: Any) -> Step:
    """The usual recipe for convolutions: float32 weights in channels-last order, float16 autocast and a scaler."""
    batch, optimizer = _images(model.to(memory_format=torch.channels_last)), _sgd(model)
    batch["pixel_values"] = batch["pixel_values"].contiguous(memory_format=torch.channels_last)
    scaler = torch.amp.GradScaler(flag_gems.device, init_scale=2**10)  # low enough for the first steps to be taken

    def step() -> torch.Tensor:
        with torch.autocast(flag_gems.device, torch.float16):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _generate(model: Any, prompt: torch.Tensor, **options: Any) -> Any:
    options |= dict(max_new_tokens=_NEW_TOKENS, min_new_tokens=_NEW_TOKENS, do_sample=False, pad_token_id=0)
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)


def _decoding(model: Any) -> Step:
    return functools.partial(_generate, model.eval(), _integers(model.config.vocab_size, 1, _PROMPT))


def _dictated_logits(model: Any) -> torch.Tensor:
    """Of each step in decoding a given text. Left to choose, variants part at one of random weights' near ties."""
    text = _integers(model.config.vocab_size - 3, 1, _PROMPT + _NEW_TOKENS) + 3  # without the special tokens
    options = dict(prefix_allowed_tokens_fn=lambda _, so_far: [int(text[0, len(so_far)])], output_logits=True)
    return torch.cat(_generate(model, text[:, :_PROMPT], return_dict_in_generate=True, **options).logits)


def _inference(model: Any, batch: int = 32, length: int = 384) -> Step:
    tokens = _integers(model.eval().config.vocab_size, batch, length)
    return torch.no_grad()(lambda: model(tokens).last_hidden_state)


class Workload(NamedTuple):
    title: str
    model: Model
    prepare: Callable[[Any], Step]
    calls: int = 2  # in each round
    checked_calls: int = 4
    has_model_kernels: bool = False
    tolerance: float = 2**-7  # of a loss, or of a result's norm
    probe: Callable[[Any], torch.Tensor] | None = None  # gives what to check, if the step's own result will not do


_llama = Model("llama", "AutoModelForCausalLM", LLAMA_1B)
_moe = Model("qwen3_moe", "AutoModelForCausalLM", QWEN3_MOE)
_flux = FluxBlock("diffusers.models.transformers.transformer_flux", "FluxTransformerBlock", architectures.FLUX_BLOCK)
_CAUSAL, _VISION = "AutoModelForCausalLM", "AutoModelForImageTextToText"
_resnet = Model("resnet", "AutoModelForImageClassification", IMAGENET)
_convnext = Model("convnext", "AutoModelForImageClassification", IMAGENET)
_vit = Model("vit", "AutoModelForImageClassification", IMAGENET)
_whisper = Model("whisper", "AutoModelForSpeechSeq2Seq", WHISPER_SMALL)
_t5 = Model("t5", "AutoModelForSeq2SeqLM", T5_BASE)
# These compute their loss in bfloat16. And a change of 1e-5 to one layer moves ResNet's fourth loss by 0.6% in stock.
_LOOSE = 2**-6
_DECODING = 5e-2  # stock's own logits are 2.7% from those of the same weights in float32
WORKLOADS = {
    "llama-train": Workload("Llama-1B training", _llama, _training(_text), has_model_kernels=True),
    "llama-rows": Workload("Llama-1B training, 16 x 512", _llama, _training(_rows), has_model_kernels=True),
    "llama-packed": Workload(
        "Llama-1B training, 16 x 512 in one row",
        _llama,
        _training(functools.partial(_packed_row, [512] * 16)),
        has_model_kernels=True,
    ),
    "llama-long-row": Workload(  # with the whole vocabulary, stock's logits would not fit in 80 GB
        "Llama-1B training, 32,768 tokens in one row, vocabulary of 32,000",
        _llama._replace(settings=LLAMA_1B | dict(vocab_size=32000)),
        _long_row_training,
        calls=1,
        checked_calls=2,
        has_model_kernels=True,
    ),
    "llama-decode": Workload(
        "Llama-1B decoding",
        _llama,
        _decoding,
        1,
        1,
        has_model_kernels=True,
        tolerance=_DECODING,
        probe=_dictated_logits,
    ),
    "bert": Workload("BERT-base inference", Model("bert", "AutoModel", {}), _inference, 10, 1, tolerance=3e-2),
    "moe-train": Workload("Qwen3-MoE training", _moe, _training(_text), has_model_kernels=True),
    **{
        f"{name}-train": Workload(f"{title} training", Model(kind, head, settings), _training(batch), 2, 4, True)
        for name, title, kind, head, settings, batch in (
            ("phi3", "Phi-3", "phi3", _CAUSAL, architectures.PHI3, _text),
            ("olmo2", "OLMo-2", "olmo2", _CAUSAL, architectures.OLMO2, _text),
            ("glm4-moe", "GLM-4-MoE", "glm4_moe", _CAUSAL, architectures.GLM4_MOE, _text),
            ("deepseek-v3", "DeepSeek-V3", "deepseek_v3", _CAUSAL, architectures.DEEPSEEK_V3, _text),
            ("gpt-oss", "gpt-oss", "gpt_oss", _CAUSAL, architectures.GPT_OSS, _text),
            ("qwen3-vl", "Qwen3-VL", "qwen3_vl", _VISION, architectures.QWEN3_VL, _text_with_images),
        )
    },
    "deepseek-v3.2-prompt": Workload(
        "DeepSeek-V3.2 prompt, 3 layers, 8,192 tokens",
        Model("deepseek_v32", "AutoModel", architectures.DEEPSEEK_V32),
        functools.partial(_inference, batch=1, length=8192),
        1,
        1,
        has_model_kernels=True,
        tolerance=_DECODING,
    ),
    "flux-block": Workload("Flux block training", _flux, _denoising, 10, 1, has_model_kernels=True, tolerance=2e-2),
    "qwen3.5-train": Workload(
        "Qwen3.5 training, 8 layers, 2 x 4,096",
        Model("qwen3_5_text", "AutoModelForCausalLM", QWEN3_5 | dict(num_hidden_layers=8)),
        _training(functools.partial(_text, batch=2, length=4096)),
        has_model_kernels=True,
    ),
    "mamba2-train": Workload(
        "Mamba2 training, 8 layers, 2 x 2,048",
        Model("mamba2", "AutoModelForCausalLM", MAMBA2),
        _training(functools.partial(_text, batch=2)),
        has_model_kernels=True,
    ),
    "resnet-train": Workload("ResNet-50 training", _resnet, _training(_images, _sgd), tolerance=_LOOSE),
    "resnet-fp16": Workload(
        "ResNet-50 training, fp16", _resnet._replace(dtype=torch.float32), _scaled_training, tolerance=_LOOSE
    ),
    "convnext-train": Workload("ConvNeXt-T training", _convnext, _training(_images), tolerance=_LOOSE),
    "vit-train": Workload("ViT-B training", _vit, _training(_images), tolerance=_LOOSE),
    "whisper-train": Workload("Whisper-small training", _whisper, _training(_speech), tolerance=_LOOSE),
    "t5-train": Workload("T5-base training", _t5, _training(_translations), tolerance=_LOOSE),
}
