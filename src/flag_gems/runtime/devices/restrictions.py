"""Fits plans to a vendor that lacks a dtype or has limits of its own, and declines the calls that cannot be fitted.

Without float64 or int64, numbers reach kernels in 32 bits. Whether addresses have 64 is the compiler's business.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from flag_gems.runtime.declines import Unsupported, supported
from flag_gems.runtime.devices.driver import Driver, Hardware, LoadedKernel
from flag_gems.runtime.planning import plan
from flag_gems.runtime.planning.builder import Call
from flag_gems.runtime.planning.dtypes import TRITON_NAMES, dtype_name
from flag_gems.runtime.planning.operands import Number, RandomState, TensorSpec
from flag_gems.runtime.planning.variants import Constant, Variant, constant, runtime_types, split_type
from flag_gems.runtime.vendor import Limits, Vendor

_INT32 = (-(2**31), 2**31 - 1)
_WIDE_INTEGER = "an integer of more than 32 bits"
_RANDOM = "the generator's 64-bit Philox state"
_DEFAULT_WARPS = 4


def restrictions_of(driver: Driver) -> Restrictions | None:
    vendor = driver.vendor
    if vendor is None or not (vendor.missing_dtypes or vendor.limits != Limits() or not driver.has_random):
        return None
    return Restrictions(vendor, driver)


class Restrictions(Driver):
    """What planners see in place of the vendor's driver."""

    def __init__(self, vendor: Vendor, driver: Driver) -> None:
        self.device_type, self.kernels = driver.device_type, driver.kernels
        self.capabilities, self.stock = driver.capabilities, driver.stock
        self._driver = driver
        self._hardware: dict[int, Hardware] = {}
        self._has_random = driver.has_random and vendor.support_int64
        self._limits = vendor.limits
        self._missing = vendor.missing_dtypes
        self._narrowed = {} if vendor.support_fp64 else {"fp64": "fp32"}
        self._narrowed |= {} if vendor.support_int64 else {"i64": "i32"}

    def hardware(self, index: int) -> Hardware:
        if index not in self._hardware:
            self._hardware[index] = replace(self._driver.hardware(index), has_int64=torch.int64 not in self._missing)
        return self._hardware[index]

    def check_call(self, call: Call) -> None:
        for each in _operands(call):
            if type(each) is TensorSpec and not each.on_host:
                self._check_tensor(each)

    def _check_tensor(self, tensor: TensorSpec) -> None:
        if tensor.dtype in self._missing:
            raise Unsupported(f"dtype {dtype_name(tensor.dtype)}")
        if "i64" in self._narrowed:
            supported(max(tensor.extent, tensor.numel) <= _INT32[1], _WIDE_INTEGER)

    def load(self, variant: Variant, index: int) -> LoadedKernel:
        types = runtime_types(variant.signature)
        for dtype in self._missing:
            supported(f"*{TRITON_NAMES[dtype]}" not in types, f"dtype {dtype_name(dtype)}")
        if "fp64" in self._narrowed and "fp64" in types:  # float32 holds too few digits for an integer
            supported(_has_narrow_floats(variant.signature), "a float among integers, which takes float64")
        options = dict(variant.options)
        if self._limits.warps and options.get("num_warps", _DEFAULT_WARPS) > self._limits.warps:
            options["num_warps"] = self._limits.warps
        signature = tuple(map(self._narrow, variant.signature))
        return self._driver.load(variant._replace(signature=signature, options=tuple(options.items())), index)

    def _narrow(self, entry: Any) -> Any:
        if isinstance(entry, Constant):
            return entry
        if isinstance(entry, str):
            name, divisor = split_type(entry)
            return self._narrowed[name] + (f":{divisor}" if divisor > 1 else "") if name in self._narrowed else entry
        if type(entry) is RandomState:  # declined here already, as it may not compile in 32 bits
            supported(self._has_random, _RANDOM)
        items = list(map(self._narrow, entry))
        if "fp64" in self._narrowed and "fp64" in entry:  # a dtype beside a number says what to read it as
            items = [constant(torch.float32) if each == constant(torch.float64) else each for each in items]
        return tuple.__new__(type(entry), items)

    def check_plan(self, made: plan.Plan, call: Call) -> None:
        for buffer in made.buffers:
            if not buffer.on_host:
                self._check_tensor(buffer)
        supported(self._has_random or not made.random, _RANDOM)
        for launch in made.launches:
            supported(math.prod(launch.grid) <= (self._limits.programs or math.inf), "the grid is too large")
            for source, what in launch.parameters if "i64" in self._narrowed else ():
                if source == plan.INTEGER:
                    supported(_INT32[0] <= what <= _INT32[1], _WIDE_INTEGER)
                elif source == plan.NUMBER_AS_INTEGER:
                    supported(_number_in(call, what).within(*_INT32), _WIDE_INTEGER)


def _operands(call: Call) -> list[Any]:
    return [each for argument in call.arguments for each in (argument if type(argument) is list else [argument])]


def _number_in(call: Call, operand_index: int) -> Number:
    if operand_index in call.host_values:
        return Number(operand_index, torch.int64, call.host_values[operand_index], call.guards)
    return next(each for each in _operands(call) if type(each) is Number and each.operand_index == operand_index)


def _has_narrow_floats(entry: Any) -> bool:
    if isinstance(entry, Constant):
        return isinstance(entry.value, torch.dtype) and entry.value.is_floating_point and entry.value.itemsize < 8
    return entry.startswith(("*fp", "*bf")) if isinstance(entry, str) else any(map(_has_narrow_floats, entry))
