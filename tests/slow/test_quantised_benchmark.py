from importlib.util import find_spec

import pytest

from tests.conftest import need


@pytest.mark.parametrize(
    "only",
    [
        "scaled_matmul/mxfp4/normal",
        "quantize/nvfp4/normal",
        "ggml/q4_k/normal",
        "matrix_units/h100-float8_e4m3fn/normal",
    ],
)
def test_a_trial_of_each_family_is_told_apart(torch, only):
    packages = ("gfloat", "ggml", "gguf", "mmasim", "torchao")
    need(all(map(find_spec, packages)), f"the corpus needs {', '.join(packages)}")
    from benchmarks.quantised.samples import build, judge

    samples, _ = build(seed=0, only=only)
    correct, faulty = [x for x in samples if not x.cause], [x for x in samples if x.cause]
    assert {judge(sample).caught for sample in correct} == {False}
    assert judge(faulty[0]).caught
