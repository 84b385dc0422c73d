"""FlagGems' decorators for Triton kernels: `libentry` launches one, and `libtuner` autotunes one into our store."""

from __future__ import annotations

import copy
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from flag_gems.runtime.adapters import triton_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.configs.store import Winner
from flag_gems.runtime.configs.tunable import current_store, milliseconds, scratch_copy

Strategy = str | Callable[[Any], Any] | None

_UNKNOWN_NAME = "a name that it lacks. Set GEMS_CONFIG_DIR to the folder that has the kernel's entries"


def _power_of_2(size: float) -> int:
    return triton.next_power_of_2(math.ceil(size))


_STRATEGIES: dict[Any, Callable[[Any], Any]] = {
    None: lambda value: value,
    "default": lambda value: value,
    "log": _power_of_2,
    "align32": lambda size: _power_of_2(size) if size < 32 else math.ceil(size / 32) * 32,
}


def _time(warmup: float, rep: float, launch: Callable[[], Any], quantiles: Sequence[float]) -> list[float]:
    return [milliseconds(launch, warmup, rep)] * len(quantiles)


class _OnDevice(triton.KernelInterface):
    """The innermost wrapper, which launches on the vendor's device. That may be the interpreter."""

    def __init__(self, jit: Any) -> None:
        self.fn, self.arg_names = jit, jit.arg_names

    def run(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        """As in FlagGems: the compiled kernel, and the arguments that came by keyword, a config's among them."""
        state = get_backend_state()
        launch = functools.partial(state.driver.launch_as_triton, self.fn) if state.vendor else self.fn.run
        return launch(*args, **kwargs), kwargs


def _is_jit(kernel: Any) -> bool:
    return not isinstance(kernel.fn, triton.KernelInterface)


def libentry() -> Callable[[Any], Any]:
    """Make a `triton.jit` kernel, under any tuners and heuristics, launch wherever flag_gems runs."""

    def decorate(kernel: Any) -> Any:
        if not isinstance(kernel, triton.KernelInterface):
            raise TypeError(f"libentry and libtuner go above triton.jit, but got {kernel!r}")
        if isinstance(kernel, (_OnDevice, LibTuner)):
            return kernel
        if _is_jit(kernel):
            return _OnDevice(kernel)
        if getattr(kernel, "values", ()) is None:
            raise ValueError(f"triton.heuristics was given None, as by get_heuristic_config for {_UNKNOWN_NAME}")
        kernel = copy.copy(kernel)
        kernel.fn = decorate(kernel.fn)
        if hasattr(kernel, "configs") and get_backend_state().device_name == "cpu":
            kernel.do_bench = functools.partial(_time, 0, 1)  # `triton.autotune` would ask a GPU's driver for its timer
        return kernel

    return decorate


def _as_text(config: Any) -> dict[str, str]:
    return {name: str(value) for name, value in config.all_kwargs().items()}


class LibTuner(triton.KernelInterface):
    """Times the configs at the first launch with each key, unless the store has the answer."""

    def __init__(
        self, kernel: Any, configs: Sequence[Any], key: Sequence[str], strategy: Strategy | Sequence[Strategy],
        options: dict[str, Any],
    ) -> None:  # fmt: skip
        self.fn = jit = libentry()(kernel)
        while not _is_jit(jit):
            jit = jit.fn
        self.arg_names, self.keys = jit.arg_names, list(key)
        self.configs = list(configs) or [triton.Config({})]
        self._has_configs = bool(configs)
        self.best_config: Any = None
        self.cache: dict[tuple[Any, ...], Any] = {}
        self._jit, self._options = jit, options
        strategies = strategy if isinstance(strategy, (list, tuple)) else [strategy] * len(self.keys)
        if len(strategies) != len(self.keys) or not all(callable(each) or each in _STRATEGIES for each in strategies):
            raise ValueError(f"each key takes a strategy, 'default', 'log', 'align32' or a function, not {strategy!r}")
        self._strategies: list[Any] = [_STRATEGIES.get(each, each) for each in strategies]

    def run(self, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self.arg_names, args), **kwargs)
        config = self.configs[0]
        if len(self.configs) > 1:
            sizes = [strategy(named[name]) for name, strategy in zip(self.keys, self._strategies) if name in named]
            key = (*sizes, *[each.dtype for each in named.values() if isinstance(each, torch.Tensor)])
            config = self.cache.get(key) or self._choose(key, args, kwargs)
        self.best_config = config
        if config.pre_hook:
            config.pre_hook(named | config.all_kwargs())
        try:
            return self.fn.run(*args, **kwargs, **config.all_kwargs())
        except TypeError as error:
            if self._has_configs:
                raise
            raise TypeError(
                f"{error}. libtuner has no configs, as from get_tuned_config for {_UNKNOWN_NAME}"
            ) from error

    def _choose(self, key: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A change to the kernel's source or to its configs starts afresh.
        version = repr((triton_private.as_jit(self._jit).cache_key, list(map(_as_text, self.configs))))
        name, store = self._jit.fn.__name__, current_store()
        op, calls = f"libtuner {name} {hashlib.sha256(version.encode()).hexdigest()[:16]}", " ".join(map(str, key))
        stored = [winner.configs.get(name) for winner in store.winners.get(op, {}).get(calls, ())]
        config = next((each for each in self.configs if _as_text(each) in stored), None)
        if config is None:
            tuner = triton.autotune(self.configs, [], **self._options)(self.fn)
            tuner.cache_results = False  # Triton's own cache does not know our key, and would answer for other sizes
            copies = _copies_to_tune_on(args, kwargs)
            if copies is None:
                tuner.nargs = dict(zip(self.arg_names, args))
                return tuner.prune_configs(kwargs)[0]
            tuner.run(*copies[0], **copies[1])
            config = tuner.best_config
            store.add([Winner(op, calls, {}, {name: _as_text(config)})])
        return self.cache.setdefault(key, config)


def _copies_to_tune_on(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None if nothing can be timed now: in a graph capture, or without the memory for the copies."""
    device_module = torch.get_device_module(get_backend_state().device_name)
    if kwargs["warmup"] or getattr(device_module, "is_current_stream_capturing", bool)():
        return None
    try:
        return scratch_copy((args, kwargs))
    except torch.OutOfMemoryError:
        return None


def libtuner(
    configs: Sequence[Any], key: Sequence[str], prune_configs_by: Any = None, reset_to_zero: Any = None,
    restore_value: Any = None, pre_hook: Any = None, post_hook: Any = None, warmup: float = 25, rep: float = 100,
    use_cuda_graph: bool = False, do_bench: Any = None, strategy: Strategy | Sequence[Strategy] = "default",
    policy: str = "default", **flagtune_options: Any,
) -> Callable[[Any], LibTuner]:  # fmt: skip
    """`triton.autotune`, on copies of the tensors, with its results kept in the tuning store.

    Args:
        strategy: for all keys or for each, what values share a result: `"default"` none, `"log"` those up to the same
            power of two, `"align32"` those up to the same multiple of 32, or those that a function maps alike.
        use_cuda_graph: as `policy` and FlagGems' `flagtune_*`, it changes nothing. Every config is timed on the device.
    """
    if policy not in ("default", "flagtune"):
        raise ValueError(f"libtuner times every config, and has no policy {policy!r}. Narrow with prune_configs_by")
    if unknown := [name for name in flagtune_options if not name.startswith("flagtune_")]:
        raise TypeError(f"libtuner has no parameter {unknown[0]!r}")
    options = dict(prune_configs_by=prune_configs_by, reset_to_zero=reset_to_zero, restore_value=restore_value)
    options |= dict(pre_hook=pre_hook, post_hook=post_hook, do_bench=do_bench or functools.partial(_time, warmup, rep))
    return lambda kernel: LibTuner(kernel, configs, key, strategy, options)
