"""The accuracy suite, drawn from the declarations. `pytest -m softmax` runs one op, `pytest -m pointwise` a family."""

import pytest

from flag_gems.runtime.planning.dtypes import dtype_name
from flag_gems.testing import hooks, opinfo, suite

ACCEPT_ANY_TENSOR = {"isinf", "isnan", "nonzero", "zero"}  # so there is no invalid call to try


def dtypes_to_test(op, config):
    if wanted := config.getoption("--dtypes"):
        return [dtype for dtype in op.dtypes if dtype_name(dtype) in wanted.split(",")] or op.dtypes[:1]
    return op.quick_dtypes if config.getoption("--quick") else op.dtypes


def pytest_generate_tests(metafunc):
    parameters = []
    for op in suite.all_ops().values():
        marks = [getattr(pytest.mark, op.name.strip("_")), getattr(pytest.mark, op.family)]
        if "dtype" in metafunc.fixturenames:
            dtypes = dtypes_to_test(op, metafunc.config)
            parameters += [
                pytest.param(op, dtype, marks=marks, id=f"{op.name}-{dtype_name(dtype)}") for dtype in dtypes
            ]
        elif metafunc.function is not test_rejects_what_stock_rejects or op.name not in ACCEPT_ANY_TENSOR:
            parameters.append(pytest.param(op, marks=marks, id=op.name))
    metafunc.parametrize("op, dtype" if "dtype" in metafunc.fixturenames else "op", parameters)


def test_matches_stock(op, dtype, device, pytestconfig):
    report = suite.check_op(op, device, dtype, pytestconfig.getoption("--quick"), pytestconfig.getoption("--ref"))
    report.assert_no_failure()
    report.assert_ran_in_triton()


def test_rejects_what_stock_rejects(op, device):
    report = suite.check_errors(op, device)
    if not report.rejected and not report.failures:
        report = suite.check_spoiled(op, device)
    report.assert_no_failure()
    assert report.rejected, "found no call that stock rejects: add a way to spoil one to testing/invalid.py"


def test_is_fully_declared(op):
    assert op.name in hooks.CASES, "the op has no cases of our own"
    unknown = [name for name in op.opinfos if name != op.name and name not in opinfo.all_opinfos()]
    assert not unknown, "no such OpInfo"
    if op.name in hooks.EXPECTED_DECLINES:
        assert any(each.declines for each in op.declarations), "declines must be documented"
