"""`Kernel`, the base of a tunable kernel, and `flagtune`, which widens search spaces."""

from __future__ import annotations

import abc
import copy
import dataclasses
import difflib
import functools
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from flag_gems.accuracy.configs import all_close, poison_free_memory
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.concurrency import interrupts
from flag_gems.runtime.configs import spaces
from flag_gems.runtime.configs.rules import Config
from flag_gems.runtime.configs.store import Store, Winner
from flag_gems.runtime.devices.detection import find_arch, normalise_target
from flag_gems.runtime.devices.driver import TritonDriver
from flag_gems.runtime.observe import notices

__all__ = ["Kernel", "flagtune"]

_PLAIN = (bool, int, float, str, torch.dtype)


def flagtune(include: str | Iterable[str] | None = None) -> None:
    """Search wider spaces from now on, for the named kernels or ops: for all if None, and for none if empty.

    It takes the place of `USE_FLAGTUNE` and `FLAGTUNE_INCLUDE`. Nothing is tuned until that is asked for.
    """
    names = [spaces.EVERY_NAME] if include is None else [include] if isinstance(include, str) else list(include)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"`include` takes the names of kernels or ops, not {include!r}")
    spaces.widened = spaces.names_in(" ".join(names))


class Kernel(abc.ABC):
    """A kernel with a config. A subclass's `__init__` sets its shape attributes, and then calls `init_config`.

    Attributes:
        name: in YAML and in the store. Defaults to the class's, in snake case.
        default_config: every key that a config may have, with its default. May be a property, as may the next.
        autotune_configs: the search space; each config may be partial. Defaults to `tune_configs.yaml`'s for `name`.
        supported_archs: such as `["hopper", "gfx942", 80]`, or vendors' names. None means any.
        config: what `forward` is to use.
    """

    name: str = "kernel"
    default_config: Mapping[str, Any] = {}
    autotune_configs: Sequence[Mapping[str, Any]] | None = None
    supported_archs: Sequence[str | int] | None = None
    config: Config

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__).lower()

    @abc.abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Launch the kernel with `self.config`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "config" not in self.__dict__:
            self.init_config()
        return self.forward(*args, **kwargs)

    def tuning_inputs(self) -> Sequence[Any]:
        """The arguments of `forward` to tune on. Tuning works on copies of them."""
        raise NotImplementedError(f"{type(self).__name__} cannot be tuned: define `tuning_inputs` to supply inputs")

    def features(self) -> dict[str, Any]:
        """What heuristics match, and what a result is stored under: the public attributes that hold plain values."""

        def is_plain(value: Any) -> bool:
            return all(map(is_plain, value)) if isinstance(value, (tuple, list)) else isinstance(value, _PLAIN)

        own = {name: value for name, value in vars(self).items() if name[0] != "_" and not hasattr(Kernel, name)}
        return {k.lower(): tuple(v) if isinstance(v, list) else v for k, v in own.items() if is_plain(v)}

    def init_config(self, config: Mapping[str, Any] | None = None, tune: bool = False) -> None:
        """Set `self.config`: `config` merged over the default, or without one, what was tuned earlier.

        Args:
            tune: run `autotune` instead.
        """
        self._check_arch()
        given = self._checked(config, "config") if config is not None else None
        if tune and not self._space():
            instead = "the default config" if given is None else "the given config"
            notices.warn(f"{type(self).__name__} has no autotune_configs, so tune=True is ignored; using {instead}")
        elif tune:
            if given is not None:
                notices.warn(f"{type(self).__name__} was given both a config and tune=True; ignoring the config")
            self.autotune()
            return
        self.config = {**self._untuned(), **(self._recall() if given is None else given)}

    def autotune(self, warmup: float = 25, rep: float = 100) -> Config:
        """Set, store and return the fastest config whose result agrees with the default one's.

        Args:
            warmup: the milliseconds for which each config runs before it is timed.
            rep: the milliseconds for which it is timed.
        """
        self._check_arch()
        if warmup < 0 or not rep > 0:
            raise ValueError(f"warmup and rep are milliseconds, and rep is above 0: got {warmup} and {rep}")
        space, untuned, before = self._space(), self._untuned(), self.__dict__.get("config")
        if not space:
            raise ValueError(
                f"{type(self).__name__} has no autotune_configs, and no tune_configs.yaml has {self.name!r}"
            )
        configs = spaces.distinct([untuned, *({**untuned, **each} for each in space)])
        state, began = get_backend_state(), time.monotonic()
        own = state.driver.default_generator(state.driver.current_device()) if state.vendor else torch.default_generator
        generators = [(each, each.get_state()) for each in (own, torch.default_generator)]
        try:
            with torch.no_grad():
                times = self._time_all(configs, own, warmup, rep)
        finally:
            self.config = untuned if before is None else before
            for generator, was in generators:  # the program draws the same numbers with and without tuning
                generator.set_state(was)
        self.config = configs[min(times, key=times.__getitem__)]
        self._remember({key: value for key, value in self.config.items() if untuned.get(key) != value})
        if spaces.flag("TRITON_PRINT_AUTOTUNING"):
            print(f"flag_gems: autotuning {self.name} took {time.monotonic() - began:.2f} s; best: {self.config}")
        return dict(self.config)

    def _time_all(
        self, configs: list[Config], generator: torch.Generator, warmup: float, rep: float
    ) -> dict[int, float]:
        """Milliseconds, by position, for the configs that are right. The first sets the standard."""
        supplied = self.tuning_inputs()
        supplied = tuple(supplied) if isinstance(supplied, (tuple, list)) else (supplied,)
        times: dict[int, float] = {}
        expected: list[torch.Tensor] = []
        for position, config in enumerate(configs):
            self.config, inputs = dict(config), scratch_copy(supplied)
            poison_free_memory(expected)
            generator.manual_seed(0)
            outcome = ""
            with interrupts.deferred():  # or a signal handler's exception would pass for the config's
                try:
                    returned = self.forward(*inputs)
                except Exception as error:
                    if not position:
                        raise
                    outcome = f"cannot run ({type(error).__name__}: {str(error)[-200:]})"
            if not outcome:
                results = _values_in((returned, inputs))
                expected = expected or [each.clone() for each in results]
                if all_close(results, expected):
                    times[position] = milliseconds(functools.partial(self.forward, *inputs), warmup, rep)
                    outcome = f"{times[position]:.4f} ms"
                else:
                    outcome = "gives another result than the default config"
                    notices.warn(f"{type(self).__name__}: rejecting {config}, which {outcome}")
            if spaces.flag("TRITON_PRINT_AUTOTUNING"):
                print(f"flag_gems: autotuning {self.name} with {config}: {outcome}")
        return times

    def _check_arch(self) -> None:
        state = get_backend_state()
        if state.arch_source != "ARCH":
            state.ask_device()
        if self.supported_archs is None:
            return
        target = state.found.target if state.found and state.arch_source != "ARCH" else None
        listed = [self.supported_archs] if isinstance(self.supported_archs, (str, int)) else self.supported_archs
        for wanted in (normalise_target(str(each)) for each in listed):
            if wanted in (state.arch, state.vendor_name, target):
                return
            if not target and state.arch and state.vendor and (arch := find_arch(wanted, state.vendor)):
                if arch.name == state.arch:
                    return
        actual = " ".join(filter(None, (state.vendor_name, state.arch, target and f"({target})"))) or "the CPU"
        raise ValueError(f"{type(self).__name__} is not supported on {actual}, only on {', '.join(map(str, listed))}")

    def _known_keys(self) -> list[str]:
        return list(self.default_config)

    def _checked(self, config: Mapping[str, Any], source: str) -> Config:
        if not isinstance(config, Mapping):
            raise TypeError(f"{type(self).__name__}: {source} must map keys to values, not be {config!r}")
        known = self._known_keys()
        for key in config:
            if key not in known:
                nearest = [each for each in known if each.lower() == str(key).lower()]
                nearest += difflib.get_close_matches(str(key), known, 1)
                hint = f"Did you mean {nearest[0]!r}?" if nearest else f"The keys are: {', '.join(known) or 'none'}"
                raise ValueError(f"{type(self).__name__}: unknown key {key!r} in {source}. {hint}")
        return dict(config)

    def _space(self) -> list[Config]:
        tuning, own = get_backend_state().tuning, self.autotune_configs
        if isinstance(own, Iterator) and own is self.autotune_configs:  # a stored generator can be read only once
            holder: Any = next(each for each in (self, *type(self).__mro__) if "autotune_configs" in vars(each))
            own = holder.autotune_configs = list(own)
        source = "autotune_configs" if own is not None else f"{self.name!r} of tune_configs.yaml"
        configs = [
            self._checked(each, source) for each in (tuning.search_space(self.name, False) if own is None else own)
        ]
        if len(configs) > spaces.MOST_CONFIGS:
            raise ValueError(
                f"{type(self).__name__}: {source} has more than the limit of {spaces.MOST_CONFIGS} configs"
            )
        if self._is_widened():
            options = {k: v for k, v in self._untuned().items() if k in ("num_warps", "num_stages")}
            wider = tuning.widen(self.name, [{**options, **each} for each in configs])
            configs = [self._checked(each, f"{self.name!r} of expand_configs.yaml") for each in wider]
        return configs

    def _is_widened(self) -> bool:
        return spaces.is_widened(self.name, type(self).__name__)

    def _untuned(self) -> Config:
        config = get_backend_state().tuning.config(self.name.lower(), dict(self.default_config), self.features())
        return self._checked(config, f"the heuristics for {self.name!r}")

    def _stored_under(self) -> tuple[str, str]:
        return f"Kernel {self.name}", " ".join(f"{name}={value}" for name, value in sorted(self.features().items()))

    def _recall(self) -> Config:
        op, calls = self._stored_under()
        winners = current_store().winners.get(op, {}).get(calls)
        config = winners[0].configs.get(self.name, {}) if winners else {}
        config = {key: _as_written(value) for key, value in config.items()}
        return config if config.keys() <= set(self._known_keys()) else {}  # or else the class has changed since

    def _remember(self, changes: Config) -> None:
        if all(map(_is_storable, changes.values())):
            current_store().add([Winner(*self._stored_under(), {}, {self.name: changes} if changes else {})])
        else:
            notices.warn(f"{type(self).__name__}: not storing {changes}: only numbers, flags, words and tuples are")


def _values_in(results: Any) -> list[torch.Tensor]:
    """What two configs must agree on: tensors and numbers, also those in a dataclass."""
    values = []
    for leaf in torch_private.tree_leaves(results):
        if isinstance(leaf, torch.Tensor):
            values.append(leaf)
        elif isinstance(leaf, float):  # as a rule it comes from a kernel, and has float32's precision
            values.append(torch.tensor(leaf, dtype=torch.float32, device="cpu"))
        elif isinstance(leaf, int) and abs(leaf) < 2**63:
            values.append(torch.tensor(leaf, device="cpu"))
        elif dataclasses.is_dataclass(leaf):
            values += _values_in([getattr(leaf, each.name, None) for each in dataclasses.fields(leaf)])
    return values


def _is_storable(value: Any) -> bool:
    return all(map(_is_storable, value)) if type(value) is tuple else type(value) in (bool, int, float, str, type(None))


def _as_written(value: Any) -> Any:
    return tuple(map(_as_written, value)) if type(value) is list else value


def current_store() -> Store:
    state = get_backend_state()
    if state.vendor is None:
        return state.tuning.store(None, -1)
    state.ask_device()
    return state.tuning.store(state.driver, state.driver.current_device())


def scratch_copy(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """With tensors copied, their strides and their sharing of memory included."""
    copies: dict[int, Any] = {}
    detached = torch_private.tree_map(lambda each: each.detach() if isinstance(each, torch.Tensor) else each, arguments)
    return torch_private.tree_map(lambda x: copy.deepcopy(x, copies) if isinstance(x, torch.Tensor) else x, detached)


def milliseconds(run: Callable[[], Any], warmup: float, rep: float) -> float:
    state = get_backend_state()
    if state.device_name != "cpu" and isinstance(state.driver, TritonDriver):
        from triton.testing import do_bench

        return do_bench(run, warmup=warmup, rep=rep, return_mode="median")
    samples: list[float] = []
    for budget in (warmup, rep):
        samples = []
        while sum(samples) < budget:
            began = time.perf_counter()
            run()
            samples.append(1e3 * (time.perf_counter() - began))
    return statistics.median(samples)
