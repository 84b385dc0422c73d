"""The loss kernel: a training step computes its loss from the hidden states, and returns no logits."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.fused.linear_loss import fused_linear_cross_entropy
from flag_gems.models.families import cache_name, is_stock, recognise
from flag_gems.models.kernel import KernelType, ModuleKernel
from flag_gems.models.patching import Patch, is_plain_linear
from flag_gems.runtime import notices

_NAMES = """
    model last_hidden_state isinstance int slice lm_head loss_function config vocab_size final_logit_softcapping torch
    tanh CausalLMOutputWithPast MoeCausalLMOutputWithPast past_key_values hidden_states attentions output_router_logits
    load_balancing_loss_func router_logits num_experts num_experts_per_tok router_aux_loss_coef to device
    cache slice_logits_to_keep
""".split()
_MULTIMODAL_NAMES = """
    model isinstance int slice lm_head loss_function config text_config vocab_size Gemma3CausalLMOutputWithPast
    past_key_values hidden_states attentions image_hidden_states cache slice_logits_to_keep
""".split()
_MULTIMODAL_PARAMETERS = ("pixel_values", "token_type_ids", "lm_kwargs")
_POSITIONAL = ("input_ids", "attention_mask", "position_ids", "past_key_values", "inputs_embeds", "labels", "use_cache")
_LOSSES = "transformers.loss.loss_utils"
_NO_LOGITS = (
    "with the loss kernel, a training step with `labels` returns logits=None. To get them, call model.eval(), or use"
    " apply_kernels(remove_kernels(model), exclude=[KernelType.LOSS])"
)


def _obstacle(model: Any) -> str | None:
    if not is_plain_linear(model.lm_head):
        return "lm_head is no plain nn.Linear on the device: it has an adapter, hooks or a special weight"
    if model.loss_function is not sys.modules[_LOSSES].ForCausalLMLoss:
        return "its loss_function is not the standard one"
    return None


def _next_token_loss(model: Any, hidden: Tensor, labels: Tensor, cap: float | None, kwargs: dict[str, Any]) -> Tensor:
    ignored, targets, items = (
        kwargs.get("ignore_index", -100),
        kwargs.get("shift_labels"),
        kwargs.get("num_items_in_batch"),
    )
    if targets is None:
        targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
    targets, head = targets.to(hidden.device).reshape(hidden.shape[:-1]), model.lm_head
    reduction = "mean" if items is None else "sum"
    loss = fused_linear_cross_entropy(hidden, head.weight, targets, head.bias, reduction, ignored, softcap=cap).float()
    return loss if items is None else loss / (items.to(loss.device) if isinstance(items, Tensor) else items)


def _training_step(
    self: Any, positional: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], Tensor] | None:
    """The inner model's arguments and the labels, or None if the call takes the model's own code."""
    if not (self.training and torch.is_grad_enabled() and hasattr(self, "gems_softcaps")) or len(args) > len(
        positional
    ):
        return None
    inputs = {**dict(zip(positional, args)), **kwargs}
    if "past_key_values" in inputs:
        inputs[self.gems_cache] = inputs.pop("past_key_values")
    labels, kept, as_dict = inputs.pop("labels", None), inputs.pop("logits_to_keep", 0), inputs.pop("return_dict", None)
    # In a tuple, the results after the missing logits would move up.
    wants_logits = isinstance(kept, Tensor) or kept or not (self.config.return_dict if as_dict is None else as_dict)
    if labels is None or wants_logits or _obstacle(self):
        return None
    if not torch.compiler.is_compiling():
        notices.warn_once("no logits", _NO_LOGITS)
    return inputs, labels


def _forward(self: Any, eager: Any, *args: Any, **kwargs: Any) -> Any:
    step = _training_step(self, _POSITIONAL, args, kwargs)
    if step is None:
        return eager(self, *args, **kwargs)
    inputs, labels = step
    home, has_router = sys.modules[self.gems_home], hasattr(self, "router_aux_loss_coef")
    if has_router and inputs.get("output_router_logits") is None:
        inputs["output_router_logits"] = self.config.output_router_logits
    outputs = self.model(**inputs)
    cap = self.config.final_logit_softcapping if self.gems_softcaps else None
    loss = _next_token_loss(self, outputs.last_hidden_state, labels, cap, inputs)
    passed_on = {name: getattr(outputs, name) for name in (self.gems_cache, "hidden_states", "attentions")}
    if not has_router:
        return home.CausalLMOutputWithPast(loss=loss, **passed_on)
    balance = None
    if inputs["output_router_logits"]:
        routing = (outputs.router_logits, self.num_experts, self.num_experts_per_tok, inputs.get("attention_mask"))
        balance = home.load_balancing_loss_func(*routing)
        loss = loss + self.router_aux_loss_coef * balance.to(loss.device)
    return home.MoeCausalLMOutputWithPast(loss=loss, aux_loss=balance, router_logits=outputs.router_logits, **passed_on)


def _multimodal_forward(self: Any, eager: Any, *args: Any, **kwargs: Any) -> Any:
    """Of Gemma 3 with its vision tower, as which all but the smallest checkpoints load. It never caps its logits."""
    step = _training_step(self, ("input_ids", "pixel_values"), args, kwargs)
    if step is None:
        return eager(self, *args, **kwargs)
    inputs, labels = step
    outputs = self.model(**inputs, labels=labels, return_dict=True)
    loss = _next_token_loss(self, outputs.last_hidden_state, labels, None, inputs)
    names = (self.gems_cache, "hidden_states", "attentions", "image_hidden_states")
    result = sys.modules[self.gems_home].Gemma3CausalLMOutputWithPast
    return result(loss=loss, **{name: getattr(outputs, name) for name in names})


class LossKernel(ModuleKernel):
    type = KernelType.LOSS
    suffixes = ("ForCausalLM", "ForConditionalGeneration")

    @classmethod
    def examine(cls, module: nn.Module) -> Patch | str:
        if module.__class__.__name__.endswith("ForCausalLM"):
            family, forward = recognise(module, _NAMES), _forward
        else:
            family, forward = recognise(module, _MULTIMODAL_NAMES, _MULTIMODAL_PARAMETERS), _multimodal_forward
        if isinstance(family, str):
            return family
        losses = sys.modules[_LOSSES]
        if not (is_stock(losses.ForCausalLMLoss) and is_stock(losses.fixed_cross_entropy)):
            return "something else has replaced the loss in transformers"
        return _obstacle(module) or dict(
            gems_forward=forward, gems_softcaps=family.softcaps, gems_cache=cache_name(module)
        )
