"""The backward pass of a call that no rehearsal foresaw, such as a loss that is computed outside the model."""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from flag_gems.runtime.adapters import torch_private, torch_rehearsal
from flag_gems.runtime.backend import BackendState
from flag_gems.runtime.background.messages import Planned
from flag_gems.runtime.background.stand_ins import StandIns, blank
from flag_gems.runtime.declare import DECLARED, schema_for
from flag_gems.runtime.devices.driver import Driver
from flag_gems.runtime.planning.builder import Call
from flag_gems.runtime.planning.operands import GeneratorSpec, Number, TensorSpec

_WITHOUT_GRADIENT = ("running_mean", "running_var", "attn_bias", "attn_mask")


def backward_calls(planned: Planned, state: BackendState, driver: Driver) -> list[Planned]:
    schema, calls = schema_for(planned.key), []

    def report(key: str, call: Call) -> None:
        calls.append(planned._replace(key=key, call=call, routes=True))

    def run() -> None:
        torch.set_num_threads(1)
        arguments = _stand_in(planned.call.arguments)
        constants = (*_WITHOUT_GRADIENT, "weight") if DECLARED[planned.key].family == "loss" else _WITHOUT_GRADIENT
        for name, value in zip(schema.names, arguments):
            if isinstance(value, torch.Tensor) and value.is_floating_point() and name not in constants:
                value.requires_grad_()
        args, kwargs = schema.unbind(arguments)
        with contextlib.suppress(Exception), StandIns(state, driver, report):  # as for an op without a gradient
            result = torch_private.tree_leaves(schema.overload(*args, **kwargs))[0]
            torch_rehearsal.run_backward(result, torch.empty_like(result))

    if planned.has_backward and not schema.written:
        with ThreadPoolExecutor(1) as pool:  # this thread may have been forked inside an op
            pool.submit(run)
    return calls[1:]


def _stand_in(value: Any) -> Any:
    if type(value) is list:
        return [_stand_in(each) for each in value]
    if type(value) is TensorSpec:
        return blank(value.shape, value.strides, value.dtype)
    return value.value if type(value) is Number else None if type(value) is GeneratorSpec else value
