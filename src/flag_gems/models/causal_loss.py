"""The loss kernel: a training step computes its loss from the hidden states, and returns no logits."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.fused.loss.linear_cross_entropy import fused_linear_cross_entropy
from flag_gems.models.families import cache_name, recognise
from flag_gems.models.kernel import KernelType, ModuleKernel
from flag_gems.models.origins import are_original
from flag_gems.models.patching import Patch, is_plain_linear
from flag_gems.runtime.observe import notices

_NAMES = """
    model last_hidden_state isinstance int slice lm_head loss_function config vocab_size final_logit_softcapping torch
    tanh CausalLMOutputWithPast MoeCausalLMOutputWithPast past_key_values hidden_states attentions output_router_logits
    load_balancing_loss_func router_logits num_experts num_experts_per_tok router_aux_loss_coef to device
    cache slice_logits_to_keep
""".split()
_POSITIONAL = ("input_ids", "attention_mask", "position_ids", "past_key_values", "inputs_embeds", "labels", "use_cache")
_LOSSES = "transformers.loss.loss_utils"
_NO_LOGITS = (
    "with the loss kernel, a training step with `labels` returns logits=None. To get them, call model.eval(), or use"
    " apply_kernels(remove_kernels(model), exclude=[KernelType.LOSS])"
)


def _obstacle(model: Any) -> str | None:
    if not is_plain_linear(model.lm_head):
        return "lm_head is no plain nn.Linear on the device: it has an adapter, hooks or a special weight"
    losses = sys.modules[_LOSSES]
    if not are_original(_LOSSES, losses.ForCausalLMLoss, losses.fixed_cross_entropy):
        return "something else has replaced the loss in transformers"
    if model.loss_function is not losses.ForCausalLMLoss:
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


def _forward(self: Any, eager: Any, *args: Any, **kwargs: Any) -> Any:
    if not (self.training and torch.is_grad_enabled()) or len(args) > len(_POSITIONAL):
        return eager(self, *args, **kwargs)
    inputs = {**dict(zip(_POSITIONAL, args)), **kwargs}
    if "past_key_values" in inputs:
        inputs[self.gems_cache] = inputs.pop("past_key_values")
    labels, kept, as_dict = inputs.pop("labels", None), inputs.pop("logits_to_keep", 0), inputs.pop("return_dict", None)
    # In a tuple, the results after the missing logits would move up.
    wants_logits = isinstance(kept, Tensor) or kept or not (self.config.return_dict if as_dict is None else as_dict)
    if labels is None or wants_logits or not hasattr(self, "gems_softcaps") or _obstacle(self):
        return eager(self, *args, **kwargs)
    if not torch.compiler.is_compiling():
        notices.warn_once("no logits", _NO_LOGITS)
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


class LossKernel(ModuleKernel):
    type = KernelType.LOSS

    @classmethod
    def examine(cls, module: nn.Module) -> Patch | str | None:
        if not module.__class__.__name__.endswith(("ForCausalLM",)):
            return None
        family = recognise(module, _NAMES)
        if isinstance(family, str):
            return family
        return _obstacle(module) or dict(
            gems_forward=_forward, gems_softcaps=family.softcaps, gems_cache=cache_name(module)
        )
