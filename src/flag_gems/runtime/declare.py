"""Declaring an op. Its overrides, selectors, direct call, tests and row in the docs all follow from the declaration."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.dispatch.reference import install_reference
from flag_gems.runtime.dispatch.registry import REGISTRY, Implementation, split_key
from flag_gems.runtime.planning.dtypes import REAL
from flag_gems.runtime.planning.schema import Schema

F = TypeVar("F", bound=Callable[..., Any])

NAMESPACE = "flag_gems"
_own_library = torch.library.Library(NAMESPACE, "FRAGMENT")


@dataclass(frozen=True)
class Declaration:
    name: str
    family: str
    keys: tuple[str, ...]
    dtypes: tuple[torch.dtype, ...]
    opinfos: tuple[str, ...]
    declines: str
    checks_own_dtypes: bool
    needs: tuple[str, ...]
    composed: bool
    takes_complex: bool


DECLARATIONS: list[Declaration] = []
DECLARED: dict[str, Declaration] = {}  # by key
SCHEMAS: dict[str, Schema] = {}


def schema_for(key: str) -> Schema:
    if key not in SCHEMAS:
        SCHEMAS[key] = Schema(key)
    return SCHEMAS[key]


def is_own(key: str) -> bool:
    return key.startswith(f"{NAMESPACE}::")


def _only_decomposes(key: str) -> bool:
    """Whether the op takes its gradient from its decomposition, so that an override would silently drop it."""
    has = torch_private.has_kernel
    # A CPU-only build of PyTorch does not show that _fused_rms_norm has a CUDA kernel.
    has_backend_kernel = has(key, "CPU") or has(key, "CUDA") or key == "_fused_rms_norm"
    return has(key, "CompositeImplicitAutograd") and not has_backend_kernel


def _check_overridable(key: str) -> None:
    if schema_for(key).is_view:
        raise ValueError(f"cannot override {key!r}: it returns a view")
    if _only_decomposes(key):
        raise ValueError(f"cannot override {key!r}: its gradient comes from its decomposition, and would be lost")


def overloads(*names: str, where: Callable[[Schema], bool] = lambda schema: True) -> list[str]:
    """The keys of the named aten ops that may be overridden and satisfy `where`.

    Left out are the `out=` forms that PyTorch generates as a functional call and a copy: they reach us anyway.
    """
    keys = []
    for key in (key for name in names for key in torch_private.variants_of(name)):
        overload = torch_private.find_overload(key)
        if overload is None or _only_decomposes(key) or torch.Tag.generated in overload.tags:
            continue
        if not schema_for(key).is_view and where(schema_for(key)):
            keys.append(key)
    return keys


def op(
    *keys: str,
    name: str | None = None,
    dtypes: Sequence[torch.dtype] = REAL,
    opinfos: Sequence[str] | None = None,
    declines: str = "",
    checks_own_dtypes: bool = False,
    needs: Sequence[str] = (),
    composed: bool = False,
    takes_complex: bool = False,
    family: str | None = None,
    listed: bool = True,
    reference: Callable[..., Any] | None = None,
) -> Callable[[F], F]:
    """Declare the decorated planner as the generic implementation of `keys`.

    Args:
        keys: aten overloads such as `"add.Tensor"`, or the full schema of a new op: `"flag_gems::f(Tensor x) -> ()"`.
            The planner takes a `PlanBuilder` and the schema's arguments by position, without the `out=` ones.
        name: the selector, test marker and row in the docs. Defaults to the planner's name. Declarations may share one.
        dtypes: those of the first tensor argument. Others are declined, unless the planner `checks_own_dtypes`.
        opinfos: PyTorch's OpInfos whose samples reach `keys`, forward or backward. Defaults to those called `name`.
        declines: for the docs, the valid calls that go to stock.
        needs: keys, such as the backward's, to enable with these wherever stock has no kernel for them.
        composed: the function is no planner. It runs in Python on real tensors for every call, takes `out=` arguments
            too, calls other ops, and may raise a `Decline` before it writes. For outputs whose size depends on data.
        takes_complex: the planner also gets complex64 and complex128 tensors. For ops that see no conjugate views.
        family: the heading in the docs. Defaults to the planner's module or package under `ops`.
        listed: false for a user's op, which has no place in the accuracy suite or the docs.
        reference: a new op in plain PyTorch, taking the schema's arguments by position. It is the oracle of the op's
            tests, and serves the calls that are `Unsupported` or whose kernel fails to compile.
    """

    def declare(planner: F) -> F:
        label = name or planner.__name__.rstrip("_")
        declaration = Declaration(
            name=label,
            family=family or family_of(planner.__module__),
            keys=tuple(_own_library_key(key) if "(" in key else key for key in keys),
            dtypes=tuple(dtypes),
            opinfos=(label,) if opinfos is None else tuple(opinfos),
            declines=declines,
            checks_own_dtypes=checks_own_dtypes,
            needs=tuple(needs),
            composed=composed,
            takes_complex=takes_complex,
        )
        if not declaration.keys:
            raise ValueError(f"op {label!r} names no overload")
        for key in declaration.keys:
            _check_overridable(key)
            if key in DECLARED:
                raise ValueError(f"{key!r} is already declared by op {DECLARED[key].name!r}")
        for key in declaration.keys:
            DECLARED[key] = declaration
            REGISTRY.add(*split_key(key), Implementation("triton", planner))
            if reference:
                install_reference(_own_library, schema_for(key), reference)
        if listed:
            DECLARATIONS.append(declaration)
        return planner

    return declare


def override(*keys: str, vendor: str, arch: str | None = None) -> Callable[[F], F]:
    """Declare a vendor's or an architecture's planner for keys. A call that it finds `Unsupported` tries the next."""

    def declare(planner: F) -> F:
        archs = frozenset([arch] if arch else [])
        for key in keys:
            if key not in DECLARED and not is_own(key):
                raise ValueError(f"no generic op declares {key!r}: declare it with `op` instead")
            REGISTRY.add(*split_key(key), Implementation(arch or vendor, planner, frozenset([vendor]), archs))
        return planner

    return declare


def family_of(module: str) -> str:
    return module.rpartition(".ops.")[2].removeprefix("flag_gems.").partition(".")[0]


def _own_library_key(schema: str) -> str:
    torch_private.on_first_lookup(NAMESPACE, None)  # they are being loaded
    _own_library.define(schema.removeprefix(f"{NAMESPACE}::"), tags=(torch.Tag.pt2_compliant_tag,))
    return schema.partition("(")[0]
