"""Has transformers load gpt-oss's experts as they are stored. Without a kernel from the hub, it dequantises them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, auto
from transformers.quantizers.quantizers_utils import should_convert_module

from flag_gems import fused
from flag_gems.fused.moe.gate import Gate
from flag_gems.fused.moe.weight_only import MX_BLOCK
from flag_gems.models.recognition.experts import Experts, experts_of


class Mxfp4Experts(nn.Module):
    """Its parameters have the names and the shapes of the checkpoint's tensors."""

    def __init__(self, count: int, hidden: int, inner: int, gate: Gate) -> None:
        super().__init__()
        self.gate = gate
        for name, n, k in (("gate_up_proj", 2 * inner, hidden), ("down_proj", hidden, inner)):
            groups = (count, n, k // MX_BLOCK)
            for part, shape in (("blocks", (*groups, MX_BLOCK // 2)), ("scales", groups), ("bias", groups[:2])):
                tensor = torch.empty(shape, dtype=None if part == "bias" else torch.uint8)
                self.register_parameter(f"{name}_{part}", nn.Parameter(tensor, requires_grad=False))

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        activation, packing, limit, alpha, offset, _ = self.gate
        return fused.mxfp4_experts(
            hidden_states, self.gate_up_proj_blocks, self.gate_up_proj_scales, self.down_proj_blocks,
            self.down_proj_scales, top_k_weights, top_k_index, activation, w1_bias=self.gate_up_proj_bias,
            w2_bias=self.down_proj_bias, interleaved=packing == "interleaved", limit=limit, alpha=alpha, offset=offset,
        )  # fmt: skip


class _Quantizer(HfQuantizer):
    is_trainable = False

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for name, module in list(model.named_modules()):
            is_stored_so = should_convert_module(name, self.quantization_config.modules_to_not_convert)
            if is_stored_so and hasattr(module, "gate_up_proj_bias"):
                found = experts_of(module)
                is_known = isinstance(found, Experts) and found.transposed and not found.gate.limits_activation
                if not (is_known and found.gate.packing in ("gate_first", "interleaved")):  # type: ignore[union-attr]
                    raise NotImplementedError(f"keep_mxfp4 is for experts like gpt-oss's, but {name} is not: {found}")
                count, inner, hidden = module.down_proj.shape
                with torch.device("meta"):
                    packed = Mxfp4Experts(count, hidden, inner, found.gate)  # type: ignore[union-attr]
                model.set_submodule(name, packed.to(module.down_proj.dtype))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if getattr(model, "tp_size", None) not in (None, 1):
            raise NotImplementedError("keep_mxfp4 does not shard experts for tensor or expert parallelism")


@contextlib.contextmanager
def keep_mxfp4() -> Iterator[None]:
    """Meanwhile, `from_pretrained` keeps a checkpoint's MXFP4 experts in 4 bits, and they run on our kernel."""
    stock = auto.AUTO_QUANTIZER_MAPPING["mxfp4"]

    def choose(config: Any, **kwargs: Any) -> Any:
        is_kept = kwargs.get("pre_quantized", True) and not config.dequantize
        return (_Quantizer if is_kept else stock)(config, **kwargs)

    auto.AUTO_QUANTIZER_MAPPING["mxfp4"] = choose
    try:
        yield
    finally:
        auto.AUTO_QUANTIZER_MAPPING["mxfp4"] = stock
