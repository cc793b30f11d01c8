"""A suite's case with `backward`, and other cases whose reference is traced in its own process."""

import pytest

from tests.kernels import plans, run_one
from ulpwatch import InputError

REFERENCE = """
def kernel(x, weight):
    gate = x.sigmoid()
    return gate * weight
"""
KERNEL = """
import torch

class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x.float().sigmoid(), weight)
        return (x.float().sigmoid() * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        gate, weight = ctx.saved_tensors
        {bug}
        return dy * weight * gate * (1 - gate), (dy * gate).sum(0)

def kernel(x, weight):
    return Gate.apply(x, weight)
"""
IN_C = """
#include <math.h>
void gate(float *x, float *weight, float *dy, float *out, float *dx, float *dweight) {
    for (int j = 0; j < 40; j++) dweight[j] = 0;
    for (int i = 0; i < 30 * 40; i++) {
        float gate = 1 / (1 + expf(-x[i]));
        out[i] = gate * weight[i % 40];
        dx[i] = dy[i] * out[i] * (1 - gate);
        dweight[i % 40] += dy[i] * gate;
    }
}
"""


def python(source):
    return {"backend": "python", "framework": "torch", "source": source}


def case(bug="", **changes):
    return {
        "name": "gate",
        "backward": True,
        "inputs": {"x": {"shape": [30, 40]}, "weight": {"shape": [40]}},
        "reference": python(REFERENCE),
        "kernel": python(KERNEL.format(bug=bug)),
        **changes,
    }


def test_each_gradient_is_a_part(torch):
    in_c = {"backend": "c", "source": IN_C, "entry": "gate"}
    in_c["args"] = ["x", "weight", "grad_out", "out", "grad_x", "grad_weight"]
    for each in (case(dtype="bfloat16"), case(kernel=in_c)):
        result = run_one(each)
        assert result["status"] == "passed"
        assert list(result["report"]["parts"]) == ["grad_x", "grad_weight"]


@pytest.mark.parametrize(
    ("bug", "cause", "words"),
    [
        ("weight = 1", "formula", "line 4 of the reference, `return gate * weight`"),
        ("dy = dy.as_strided(dy.shape, (40, 1))", "strides", "wrong for a strided one"),
        ("weight.data += 1", "input_modified", "its input weight"),
    ],
)
def test_a_bug_in_the_backward_pass_is_named(torch, bug, cause, words):
    finding = run_one(case(bug))["report"]["findings"][0]
    assert finding["cause"] == cause
    assert words in finding["message"]


def test_an_unseeded_reference_gets_no_verdict(torch):
    source = "import torch\ndef kernel(x, weight): return x + 1e-9 * torch.rand_like(x)"
    result = run_one(case(backward=False, reference=python(source), kernel=python(source)))
    assert result["status"] == "unchecked"
    assert "rand_like is not seeded" in result["report"]["checks"][0]["details"]["unchecked"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"reference": {"backend": "python", "source": REFERENCE}}, "whose `framework` is 'torch'"),
        ({"inputs": {"x": {"shape": [3]}, "grad_x": {"shape": [3]}}}, "needs the name grad_x"),
        ({"inputs": {"x": {"shape": [3]}, "grad_out": {"shape": [4]}}}, "is like its output"),
        ({"dtype": "int32"}, "needs a floating-point input"),
    ],
)
def test_a_backward_pass_that_cannot_run_is_refused(changes, words):
    with pytest.raises(InputError, match=words):
        plans(case(**changes))
