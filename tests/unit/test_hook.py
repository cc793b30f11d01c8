import logging

import numpy as np
import pytest

import ulpwatch
from tests.vectors import load


def test_an_in_place_kernel_is_judged_against_the_inputs_as_they_were():
    checker, x = ulpwatch.CpuCompare(enabled=True), np.arange(6, dtype=np.float32)
    with checker.around("mul", {"a": x, "b": x}, x) as right:
        x *= x
    with checker.around("mul", {"a": x, "b": x}, x) as wrong:
        x += x
    assert (right.report.passed, wrong.report.passed) == (True, False)


def test_a_partial_update_is_judged_against_the_old_destination():
    table, rows = np.ones((3, 2), np.float32), np.zeros((1, 2), np.float32)
    for written, passed in (([0, 1], False), ([2], True)):
        with ulpwatch.CpuCompare(enabled=True).around(
            "set_rows", {"rows": rows, "indices": [written[-1]]}, table
        ) as launch:
            table[written] = rows
        assert launch.report.passed == passed


@pytest.mark.parametrize(
    "case",
    [case for case in load("ggml_relative") if "output" in case["expected"]],
    ids=lambda case: case["name"],
)
def test_the_output_afterwards_is_ggmls(case):
    output = np.zeros_like(case["inputs"]["dev"])
    with ulpwatch.CpuCompare(enabled=True, **case["params"]).around(
        "cont", {"x": case["inputs"]["ref"]}, output
    ) as launch:
        output[...] = case["inputs"]["dev"]
    assert launch.report.to_dict()["checks"][0]["failures"] == case["expected"]["mismatches"]
    np.testing.assert_array_equal(output, case["expected"]["output"])


def test_the_cpu_result_reaches_a_strided_pytorch_tensor(torch):
    x = torch.arange(6).reshape(2, 3).to(torch.bfloat16)
    output = torch.zeros(3, 2, dtype=torch.bfloat16).T
    with ulpwatch.CpuCompare(enabled=True, use_cpu_result=True).around(
        "add", {"a": x, "b": x}, output
    ) as launch:
        pass
    assert not launch.report.passed
    assert torch.equal(output, x + x)


def test_the_log_has_the_first_elements_the_middle_and_the_last(caplog):
    x = np.arange(20, dtype=np.float32)
    for settings, shown in (
        ({"max_log_elements": 2}, ["[0]", "[1]", "[10]", "[19]", "1"]),
        ({"log_differences": False}, []),
    ):
        caplog.clear()
        with (
            caplog.at_level(logging.INFO),
            ulpwatch.CpuCompare(enabled=True, **settings).around("add", {"a": x, "b": x}, x) as launch,
        ):
            pass
        assert not launch.report.passed
        assert [line.split()[0] for message in caplog.messages for line in message.splitlines()[1:]] == shown


def test_disabled_it_does_nothing_and_enabled_it_refuses_an_unknown_op():
    with ulpwatch.CpuCompare().around("rwkv", {}, None) as launch:
        pass
    assert launch.report is None
    with (
        pytest.raises(ulpwatch.InputError, match="unknown op"),
        ulpwatch.CpuCompare(enabled=True).around("rwkv", {}, None),
    ):
        pass


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_an_input_that_is_not_the_output_must_not_change(dtype):
    a, b, output = np.ones((3, 4), dtype)
    for damage, modified in ((0, []), (1, ["b"])):
        with ulpwatch.CpuCompare(enabled=True).around("add", {"a": a, "b": b}, output) as launch:
            output[:] = a + b
            b += damage
        assert (launch.report.passed, launch.report.to_dict()["modified_inputs"]) == (not damage, modified)
