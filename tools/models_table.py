"""Writes docs/models.md: which kernels each model type of transformers gets. It builds them on the meta device."""

from __future__ import annotations

import collections
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import flag_gems
from flag_gems import KernelType

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
VISION_LANGUAGE = """
    gemma3 gemma4 glm4v glm4v_moe internvl llava mllama llama4 muse_glimmer paligemma qwen2_vl qwen2_5_vl qwen3_vl
    qwen3_vl_moe qwen3_5 qwen3_5_moe smolvlm
""".split()
WITHOUT_A_HEAD = "pixtral qwen2_vl_text qwen2_5_vl_text qwen3_vl_text qwen3_vl_moe_text".split()
INCOMPLETE = "hunyuan_v1_dense hunyuan_v1_moe ministral nemotron".split()  # their defaults lack these sizes
SIZES = dict(head_dim=128, num_key_value_heads=8)
LAYERS = (KernelType.RMSNORM, KernelType.SWIGLU, KernelType.ROPE, KernelType.MOE)
INTRODUCTION = """\
# Models

Which [model kernels](model-kernels.md) each model type gets, as transformers {version} builds it by default.
`apply_kernels` has no such list: a model that is missing here gets the kernels that its modules qualify for, and
`kernel_report(model)` shows them. `python tools/models_table.py` writes this page.

Of the {built} causal language models that can be built so, {fused} get a kernel for their norms, MLPs, RoPE or experts.
Each of the 53 types that Liger-Kernel 0.8 lists gets at least what Liger fuses there.
"""


def kernels_of(kind: str, head: Any, **settings: Any) -> tuple[KernelType, ...] | None:
    try:
        with torch.device("meta"):
            model = head.from_config(transformers.AutoConfig.for_model(kind, **settings))
    except Exception:  # some default configs are incomplete
        return None
    reasons = (None, f"the model is not on {flag_gems.device}")
    fitting = [each for each in flag_gems.kernel_report(model) if each.reason in reasons]
    return tuple(dict.fromkeys(each.kernel for each in fitting if each.kernel is not KernelType.GENERATION))


def survey(kinds: Any, head: Any, **settings: Any) -> dict[str, tuple[KernelType, ...]]:
    found = {kind: kernels_of(kind, head, **settings) for kind in sorted(kinds)}
    return {kind: kernels for kind, kernels in found.items() if kernels is not None}


def section(title: str, found: dict[str, tuple[KernelType, ...]]) -> list[str]:
    rows = collections.defaultdict(list)
    for kind, kernels in found.items():
        rows[", ".join(f"`{each.name}`" for each in kernels) or "none"].append(kind)
    ordered = sorted(rows.items(), key=lambda row: -len(row[1]))
    return [f"## {title}\n", "| Kernels | Types |", "|---|---|", *(f"| {a} | {', '.join(b)} |" for a, b in ordered), ""]


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    causal = survey(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM)
    others = survey(VISION_LANGUAGE, transformers.AutoModelForImageTextToText)
    others |= survey(WITHOUT_A_HEAD, transformers.AutoModel)
    others |= survey(INCOMPLETE, transformers.AutoModelForCausalLM, **SIZES)
    fused = sum(any(each in LAYERS for each in kernels) for kernels in causal.values())
    introduction = INTRODUCTION.format(version=transformers.__version__, built=len(causal), fused=fused)
    sections = [
        *section("Causal language models", causal),
        *section("Vision-language models, and Liger's other types", others),
    ]
    PAGE.write_text("\n".join([introduction, *sections]))


if __name__ == "__main__":
    main()
