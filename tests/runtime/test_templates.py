"""Plans that hold for a range of sizes."""

import math
from pathlib import Path

import pytest

from flag_gems.runtime.planning.symbolic import Opcode, Trace


@pytest.mark.interpreter
def test_a_templates_plan_is_the_one_that_python_makes(python):
    script = Path(__file__).with_name("resized_calls.py")
    code = f"import runpy, sys; sys.argv[1:] = '0', '40', '2'; runpy.run_path({str(script)!r})"
    assert int(python(code, GEMS_LAUNCHER="native", ARCH="hopper").stdout) > 400


def test_new_sizes_give_right_results_without_planning(python):
    code = """
        import torch, flag_gems
        from flag_gems.runtime.planning.planner import Planning

        plan, planned = Planning.plan, []
        Planning.plan = lambda self, *arguments: planned.append(self.key) or plan(self, *arguments)

        def step(cache, token, power):
            return torch.cat((cache, token), 1).pow(power).mean(1).softmax(-1)

        for length in range(17, 31):
            operands = torch.rand(2, length, 8, device=flag_gems.device), torch.rand(2, 1, 8, device=flag_gems.device)
            for power in (2, 3):  # each has a kernel of its own
                expected = step(*operands, power)
                with flag_gems.use_gems(policy="triton"):
                    result = step(*operands, power)
                torch.testing.assert_close(result, expected)
            if length == 26:
                planned.clear()
        assert not planned, planned
    """
    python(code, GEMS_LAUNCHER="native")


@pytest.mark.parametrize("use", [range, hash, float, int, str, "{:d}".format, math.sqrt, [0].__mul__, lambda n: 2**n])
def test_a_use_that_is_not_recorded_guards_the_value(use):
    trace = Trace([12])
    result = use(trace.inputs[0])
    assert result == use(12) and trace.words == [Opcode.VALUE, 0, 0, 12]


@pytest.mark.interpreter
def test_the_ops_of_a_model_are_not_planned_at_each_new_length(python):
    script = Path(__file__).with_name("new_lengths.py")
    assert python(f"import runpy; runpy.run_path({str(script)!r})", GEMS_LAUNCHER="native", ARCH="hopper").stdout == ""
