"""All that a captured step has baked in: addresses, Python attributes and global settings.

A graph is replayed only while the fingerprint is the one that it was captured under. The values in a weight are no
part of it, since the graph reads them at each replay. A fingerprint holds no reference to the model.
"""

from __future__ import annotations

import enum
import sys
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from flag_gems.models.functions import methods_used
from flag_gems.models.patching import original_class
from flag_gems.runtime.dispatch import scopes
from flag_gems.runtime.dispatch.registry import REGISTRY
from flag_gems.runtime.planning import ambient

_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size})
_HANDLES = {"_require_grads_hook", "_require_grads_hooks"}  # new whenever a trainer turns checkpointing back on
_IGNORED = frozenset(vars(nn.Module())) - {"training"} | {"generation_config", *_HANDLES}
_DEPTH = 4  # of nested containers


def _of_tensor(tensor: Tensor) -> Any:
    if type(tensor) is not nn.Parameter and hasattr(tensor, "__tensor_flatten__"):  # as torchao's quantised weights
        names, _ = tensor.__tensor_flatten__()
        return type(tensor), id(tensor), [_of_tensor(getattr(tensor, name)) for name in names]
    if tensor.layout is not torch.strided:
        return id(tensor)
    if tensor.is_cpu and tensor.ndim == 0:  # a kernel gets its value, and not its address
        return tensor.data_ptr(), repr(tensor.item())
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _of_value(value: Any, configs: dict[int, Any], depth: int = 0) -> Any:
    if type(value) in _PLAIN or isinstance(value, enum.Enum):
        return value
    if isinstance(value, Tensor):
        return _of_tensor(value)
    if isinstance(value, PreTrainedConfig):
        if id(value) not in configs:
            configs[id(value)] = None
            configs[id(value)] = _of_value(vars(value), configs)
    elif isinstance(value, dict) and depth < _DEPTH:
        return [(_of_value(key, configs), _of_value(each, configs, depth + 1)) for key, each in value.items()]
    elif isinstance(value, (list, tuple, set, frozenset)) and depth < _DEPTH:
        return [_of_value(each, configs, depth + 1) for each in value]
    elif isinstance(value, MethodType):
        return id(value.__self__), _of_value(value.__func__, configs)
    elif isinstance(value, FunctionType):
        return id(value), value.__code__
    return id(value), type(value)


def _settings(device_type: str) -> Any:
    cuda = torch.backends.cuda
    return (
        device_type == "cuda" and torch.cuda.current_stream().cuda_stream,  # the buffers belong to it
        scopes.applied.keys,
        scopes.applied.policy,
        {key: each.name for key, each in REGISTRY.preferences().items()},
        [read() for read in ambient.READERS.values()],
        torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        (cuda.matmul.allow_bf16_reduced_precision_reduction, cuda.matmul.allow_fp16_reduced_precision_reduction),
    )


def _functions_in(scope: Any) -> list[int]:
    return [id(each) for each in list(scope.values()) if callable(each)]


def _code(classes: dict[type, None]) -> Any:
    """The classes' methods, and the functions of the files that define them. Programs replace both."""
    methods = [each for cls in classes for each in methods_used(cls).values()]
    homes = [nn.functional.__name__, *dict.fromkeys(cls.__module__ for cls in classes)]
    scopes_used = [ALL_ATTENTION_FUNCTIONS, *(vars(sys.modules[each]) for each in homes if each in sys.modules)]
    return [(id(each), each.__code__) for each in methods], list(map(_functions_in, scopes_used))


def fingerprint(modules: list[nn.Module], device_type: str) -> list[Any]:
    configs: dict[int, Any] = {}
    found: list[Any] = [_settings(device_type), _code(dict.fromkeys(map(original_class, modules))), configs]
    for module in modules:
        attributes = vars(module)
        found += (type(module), type(module).forward, list(map(id, attributes["_modules"].values())))
        for tensor in (*attributes["_parameters"].values(), *attributes["_buffers"].values()):
            found.append(None if tensor is None else _of_tensor(tensor))
        for name, value in attributes.items():
            if name not in _IGNORED:
                found += (name, value if type(value) in _PLAIN else _of_value(value, configs))
    return found
