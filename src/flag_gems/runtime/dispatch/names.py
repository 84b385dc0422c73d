"""The names by which users select ops and call them: aten's, ours, and FlagGems' function names."""

from __future__ import annotations

import functools
import re

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.declare import DECLARED, is_own

# FlagGems' function names that `function_names` cannot derive from the key.
_IRREGULAR = {
    "_grouped_mm": "group_mm",
    "arange.start_step": "arange_start",
    "div.Scalar": "true_divide",
    "div.Tensor": "true_divide",
    "div.out": "true_divide_out",
    "div_.Scalar": "true_divide_",
    "div_.Tensor": "true_divide_",
    "div.Scalar_mode": "div_mode",
    "div.Tensor_mode": "div_mode",
    "div_.Scalar_mode": "div_mode_",
    "div_.Tensor_mode": "div_mode_",
    "log_sigmoid_backward.grad_input": "log_sigmoid_backward_out",
    "ne_.Scalar": "not_equal_scalar_",
    "ne_.Tensor": "not_equal_",
    "pow_.Scalar": "pow_tensor_scalar_",
    "pow_.Tensor": "pow_tensor_tensor_",
    "prod.dim_int": "prod_dim",
    "scatter_reduce.two_out": "scatter_reduce_out",
    "searchsorted.Tensor_out": "searchsorted_out",
    "sum.IntList_out": "sum_dim_out",
    "sum.dim_IntList": "sum_dim",
    "xlogy.OutScalar_Other": "xlogy_tensor_scalar_out",
    "xlogy.OutScalar_Self": "xlogy_scalar_tensor_out",
    "xlogy.OutTensor": "xlogy_out",
    "xlogy.Scalar_Other": "xlogy_tensor_scalar",
    "xlogy.Scalar_Self": "xlogy_scalar_tensor",
    "xlogy_.Scalar_Other": "xlogy_tensor_scalar_",
}

# The same for names that are only called, and select nothing.
_ALIASES = {
    "_list_to_tensor": "_list_to_tensor",  # one of TorchScript's builtins
    "fft": "fft_fft",
    **dict.fromkeys(("float_power_scalar_tensor", "float_power_tensor_tensor"), "float_power"),
    "float_power_scalar_tensor_out": "float_power",
    **dict.fromkeys(("float_power_tensor_scalar_", "float_power_tensor_tensor_"), "float_power_"),
    **dict.fromkeys(("where_scalar_other", "where_scalar_self"), "where"),
    **dict.fromkeys(("xor", "xor_scalar", "xor_scalar_tensor"), "bitwise_xor"),
    **dict.fromkeys(("xor_", "xor_scalar_"), "bitwise_xor_"),
}

# Aten has ops of these names, but the direct calls run the op beneath: one that returns more, or works in place.
_BENEATH = """batch_norm batch_norm_backward dropout group_norm layer_norm log_softmax nll_loss softmax
exponential log_normal put random uniform zero _foreach_copy _foreach_zero _fused_adam _fused_sgd _amp_update_scale
_amp_foreach_non_finite_check_and_unscale""".split()


def function_names(key: str) -> list[str]:
    """The function names that stand for `key`, the usual one first. `_softmax.out` is `softmax` and `softmax_out`."""
    base, _, variant = key.partition(".")
    if base.startswith("__"):
        return [base]
    suffix = "_" if base.endswith("_") else ""
    plain = base.strip("_")
    stem = re.sub(r"^(native|linalg)_|_data$", "", plain)
    names = [_IRREGULAR[key]] if key in _IRREGULAR else []
    for each in dict.fromkeys((stem, plain, base.rstrip("_"))):
        names.append(each + suffix)
        if variant:
            names.append(f"{each}_{variant.lower()}{suffix}")
    return names


_index: dict[str, list[str]] = {}
_indexed = 0


def keys_by_name() -> dict[str, list[str]]:
    """Every name that selects aten keys. A name means the first of: an aten op or key, a function, a declaration."""
    global _index, _indexed
    if _indexed != len(DECLARED):
        aten: dict[str, list[str]] = {}
        functions: dict[str, list[str]] = {}
        declared: dict[str, list[str]] = {}
        for key, declaration in DECLARED.items():
            if is_own(key):
                continue
            base, _, variant = key.partition(".")
            for name in (base, f"{base}.{variant or 'default'}"):
                aten.setdefault(name, []).append(key)
            for name in dict.fromkeys(function_names(key)):
                functions.setdefault(name, []).append(key)
            declared.setdefault(declaration.name, []).append(key)
        _index, _indexed = {**declared, **functions, **aten}, len(DECLARED)
    return _index


@functools.cache
def aten_ops_by_name() -> dict[str, str]:
    """The aten op that each name stands for, whether or not we have a kernel for it. An op's own name comes first."""
    bases = {key: key.partition(".")[0] for key in torch_private.aten_keys()}
    derived = {name: base for key, base in bases.items() for name in function_names(key)}
    derived |= {f"{base}_out": base for key, base in bases.items() if key.endswith("out")}
    return {**derived, **_ALIASES, **{base: base for base in bases.values()}}


def called_op(name: str) -> str | None:
    """The aten op that the direct call `name` runs.

    As a selector `cdist` is `_cdist_forward` and `cauchy` is `cauchy_`, but a call means the op of that very name.
    """
    if name == "grid_sample":  # a function of `torch.nn.functional`, and no aten op
        return None
    keys = [key for key, each in _IRREGULAR.items() if each == name] or keys_by_name().get(name)
    named = aten_ops_by_name().get(name)
    return keys[0].partition(".")[0] if keys and (named != name or name in _BENEATH) else named
