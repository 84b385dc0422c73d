import pytest

from flag_gems import extern
from flag_gems.runtime.dispatch.registry import REGISTRY, split_key


@pytest.fixture(autouse=True)
def nothing_preferred():
    yield
    for key in REGISTRY.preferences():
        REGISTRY.prefer(*split_key(key), None)
    extern.enable(flashinfer=False, faster_transformer=False, cutlass=False)
