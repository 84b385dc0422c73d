"""Every use of PyTorch's private Python API. tests/test_private_api.py fails when a release moves a piece."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map"]

F = TypeVar("F", bound=Callable[..., Any])
OpOverload = torch._ops.OpOverload
_C: Any = torch._C
_pending = threading.local()
_prims = torch.library.Library("prims", "FRAGMENT")


class EagerDispatchMode(TorchDispatchMode):
    """For a process that never uses `torch.compile`: other modes spend two seconds importing it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def qualified(key: str) -> str:
    return key if "::" in key else f"aten::{key}"


def find_overload(key: str) -> OpOverload | None:
    """The operator for a key such as `add.Tensor` or `flag_gems::rope`."""
    namespace, _, rest = qualified(key).partition("::")
    name, _, variant = rest.partition(".")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    overload = getattr(packet, variant or "default", None)
    # torch.ops also lists TorchScript's builtins, which the dispatcher does not know.
    return overload if isinstance(overload, OpOverload) and _C._dispatch_has_kernel(qualified(key)) else None


def on_first_lookup(namespace: str, load: Callable[[], None] | None) -> None:
    """Call `load` before the first lookup in `torch.ops.<namespace>`, as by a saved graph. None cancels that."""
    ops, plain = getattr(torch.ops, namespace), torch._ops._OpNamespace

    def lookup(self: Any, name: str) -> Any:
        if load and not name.startswith("__"):
            self.__class__ = plain
            load()
        return plain.__getattr__(self, name)

    ops.__class__ = type(plain.__name__, (plain,), {"__getattr__": lookup}) if load else plain


def variants_of(name: str) -> list[str]:
    """The keys of every overload of an aten op."""
    return [key_of_schema(schema) for schema in _C._jit_get_schemas_for_operator(f"aten::{name}")]


def aten_keys() -> list[str]:
    """Every aten overload that the dispatcher knows."""
    return sorted(name[6:] for name in _C._dispatch_get_all_op_names() if name.startswith("aten::"))


def takes_arguments(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the call fits the schema of any overload of the aten op."""
    try:
        _C._jit_resolve_packet(f"aten::{name}", *args, **kwargs)
    except RuntimeError:
        return False
    return True


def schema_of(overload: OpOverload) -> Any:
    return overload._schema


def key_of_schema(schema: Any) -> str:
    name = schema.name.removeprefix("aten::")
    return f"{name}.{schema.overload_name}" if schema.overload_name else name


def key_of(overload: OpOverload) -> str:
    return key_of_schema(overload._schema)


def has_kernel(key: str, dispatch_key: str) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(qualified(key), dispatch_key)


def has_stock_kernel(key: str, dispatch_key: str) -> bool:
    """Whether a call at `dispatch_key` finds any kernel, composite ones included."""
    return _C._dispatch_has_computed_kernel_for_dispatch_key(qualified(key), dispatch_key)


def dispatch_table(key: str) -> str:
    return _C._dispatch_dump(qualified(key))


def kernel_count(key: str, dispatch_key: str) -> int:
    """Of those registered at `dispatch_key`, one over another."""
    return sum(line.startswith((f"{dispatch_key}:", f"{dispatch_key} (")) for line in dispatch_table(key).splitlines())


def keyset(dispatch_key: str) -> Any:
    return _C.DispatchKeySet(getattr(_C.DispatchKey, dispatch_key))


def private_use_name() -> str:
    """The device type behind the PrivateUse1 key."""
    return _C._get_privateuse1_backend_name()


def with_numbers_as_tensors(call: Callable[[], Any]) -> Any:
    """Run `call` while PyTorch's argument parser wraps Python numbers given for tensors.

    A Python kernel receives `2.5` for the `other` of `x * 2.5`, but cannot pass it on: only the parser can make the
    wrapped tensor that promotes like a number. It does so for as long as any op of the `prims` namespace is running.
    """
    _pending.call = call
    _trampoline()()
    result, _pending.result = _pending.result, None
    return result


@functools.cache
def _trampoline() -> Callable[[], None]:
    def run_pending() -> None:
        call, _pending.call = _pending.call, None
        _pending.result = call()

    _prims.define("_flag_gems_call() -> ()")
    _prims.impl("_flag_gems_call", run_pending, "CompositeExplicitAutograd")
    return torch.ops.prims._flag_gems_call.default


# They are used again, because PyTorch never frees the strings of one that it has made.
_idle_libraries: dict[tuple[str, str], list[Any]] = {}


def register_kernel(key: str, kernel: Callable[..., Any], dispatch_key: str) -> Callable[[], None]:
    """Put a Python kernel over the present one, and return the function that takes it off again.

    `torch.library.Library` would do, but keeps a record of overridden keys that it cannot restore.
    """
    namespace, _, name = qualified(key).partition("::")
    idle = _idle_libraries.setdefault((namespace, dispatch_key), [])
    library = idle.pop() if idle else _C._dispatch_library("IMPL", namespace, dispatch_key, __file__, 0)
    library.impl(name, dispatch_key, kernel, False)

    def remove() -> None:
        library.reset()
        idle.append(library)

    return remove


@functools.cache
def spend_override_warning() -> None:
    """PyTorch warns once a process that a kernel was overridden. Have it do so now, unseen, about an op of ours."""
    library = torch.library.Library("flag_gems", "FRAGMENT")
    library.define("_overridden() -> ()")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for remove in [register_kernel("flag_gems::_overridden", print, "CPU") for _ in range(2)]:
            remove()
    library._destroy()


def below_autograd(overload: OpOverload) -> Callable[..., Any]:
    """`overload` without its autograd kernel. Dispatch modes and tensor subclasses still see the call."""
    guard, dispatch = _C._AutoDispatchBelowAutograd, overload._op

    def call(*args: Any) -> Any:
        with guard():
            return dispatch(*args)

    return call


def is_transforming() -> bool:
    """Whether this runs inside a `torch.func` transform or a level of forward-mode differentiation."""
    return _C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """It does not wait for the device."""
    torch._assert_async(condition, message)


def is_under_dispatch_mode() -> bool:
    return _C._len_torch_dispatch_stack() > 0


def dispatch_modes() -> list[Any]:
    return [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())]


def is_in_autograd_function() -> bool:
    """Whether this runs in the `forward` of an `autograd.Function`, which turns forward-mode differentiation off."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def saved_tensors_hooks() -> Any:
    """The innermost pair, such as that of a checkpoint, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python that prepares it for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def shallow_copy(module: torch.nn.Module, children: dict[str, Any], forward: Any = None) -> Any:
    """It shares all but `children` with `module`. Given a `forward`, calling it runs just that, without hooks."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _modules={**module._modules, **children}, _compiled_call_impl=None)
    if forward is not None:
        vars(copy).update(forward=forward, _call_impl=forward)
    return copy


def is_compiled(module: torch.nn.Module) -> bool:
    """After `module.compile()`, `torch.compile(module)` or `module.forward = torch.compile(module.forward)`."""
    return module._compiled_call_impl is not None or hasattr(module.forward, "_torchdynamo_orig_callable")


def result_hooks(module: torch.nn.Module) -> list[Any]:
    """The hooks that see what `module` returns, or its gradient."""
    everywhere = torch.nn.modules.module._global_forward_hooks
    kinds = (module._forward_hooks, module._backward_hooks, module._backward_pre_hooks, everywhere)
    return [hook for hooks in kinds for hook in hooks.values()]


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` does more than run its class's `forward`."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or "forward" in module.__dict__ or torch.nn.modules.module._has_any_global_hook())


def is_sharded_by_fsdp(module: torch.nn.Module) -> bool:
    """Whether it is, or lies inside, a unit of either FSDP."""
    return getattr(module, "_is_fsdp_managed_module", False)


def tensor_without_storage(cls: Any, like: torch.Tensor, device: torch.device) -> Any:
    """An instance of a subclass that has `__torch_dispatch__`, with the dtype and the layout of `like`."""
    layout = dict(strides=like.stride(), storage_offset=like.storage_offset(), dtype=like.dtype, device=device)
    return cls._make_wrapper_subclass(cls, like.shape, **layout)


def without_subclass_functions() -> Any:
    """A context in which the `__torch_function__` of tensor subclasses is not called."""
    return _C.DisableTorchFunctionSubclass()


def without_subclass_dispatch() -> Any:
    return _C._DisableTorchDispatch()


def registered_in(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own parameters, buffers and children. Unlike the public iterators, it keeps None and duplicates."""
    return {**module._parameters, **module._buffers, **module._modules}


def receives_lazy_bits(key: str) -> bool:
    """Whether negative views and zero tensors reach the op's kernel. For most ops the dispatcher resolves them."""
    return any(
        has_kernel(key, bit)
        and _C._dispatch_kernel_for_dispatch_key_is_fallthrough(qualified(key), getattr(_C.DispatchKey, bit))
        for bit in ("Negative", "ZeroTensor")
    )


def lazy_bits(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values differ from those in its memory. Conjugate views are complex, hence declined."""
    return tensor.is_neg() or tensor._is_zerotensor()


def bump_versions(tensors: Sequence[torch.Tensor]) -> None:
    _C._increment_version(tensors)


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def float32_precision(op: str) -> str:
    return _C._get_fp32_precision_getter("cuda", op)


def cuda_shortcuts() -> tuple[Callable[[], int], Callable[[int], int], Callable[..., torch.Tensor]]:
    """Current device, current stream and `empty_strided`, each several times cheaper than its public form."""
    return _C._cuda_getDevice, _C._cuda_getCurrentRawStream, _C._dynamo.guards._empty_strided_cuda


def empty_strided_cpu(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Allocates without passing the dispatcher."""
    return _C._dynamo.guards._empty_strided_cpu(shape, strides, dtype)


def hidden_from_compiler(function: F) -> F:
    """Keep `torch.compile` from tracing a function that the dispatcher calls, and all that it calls. Costs nothing."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def constant_for_compiler(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the two seconds that it spends importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def compiling_backward_early() -> Any:
    """A context in which `torch.compile` compiles a backward pass together with its forward pass."""
    from torch._functorch import config

    return config.patch(force_non_lazy_backward_lowering=True)


def generator_address(generator: torch.Generator) -> int:
    return generator._cdata  # type: ignore[attr-defined]


def uses_cxx11_abi() -> bool:
    return _C._GLIBCXX_USE_CXX11_ABI


def stop_allocating_to_pool(device: int, pool: Any) -> None:
    _C._cuda_endAllocateToPool(device, pool)


def spin_device(cycles: int) -> None:
    torch.cuda._sleep(cycles)
