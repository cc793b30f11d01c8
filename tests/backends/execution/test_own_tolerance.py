"""`auto` with a case's own reference."""

import pytest

from tests.kernels import run_one

SEQUENTIAL = "np.cumsum(x, -1, dtype=np.float32)[:, -1].astype(x.dtype)"
GELU = "0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))"
SOFTMAX = "(e := np.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)"


def status(reference, kernel, shape, output, dtype="float32", **generated):
    sides = {
        role: {"backend": "python", "source": f"import numpy as np\ndef kernel(x): return {body}"}
        for role, body in {"reference": reference, "kernel": kernel}.items()
    }
    case = {
        "name": "own",
        "dtype": dtype,
        "inputs": {"x": {"shape": shape, **generated}},
        "output": {"shape": output},
    }
    result = run_one({**case, **sides})
    assert result["report"]["checks"][0]["rule"] == "auto"
    return result["status"]


@pytest.mark.parametrize(
    ("reference", "correct", "faulty", "shape", "output", "settings"),
    [
        ("x.sum(-1)", SEQUENTIAL, "x[:, :-1].sum(-1)", [200, 8192], [200], {}),
        ("x.sum(-1)", SEQUENTIAL, "x[:, :-1].sum(-1)", [200, 4096], [200], {"offset": 3}),
        ("x.sum(-1)", SEQUENTIAL, "np.cumsum(x, -1)[:, -1]", [200, 1024], [200], {"dtype": "float16"}),
        (
            "x @ x.T",
            "np.cumsum(x[:, None] * x, -1)[..., -1]",
            "(y := np.float32(np.float16(x))) @ y.T",
            [40, 512],
            [40, 40],
            {},
        ),
        (
            GELU,
            "x / (1 + np.exp(-1.5957691216057308 * (x + 0.044715 * x**3)))",
            GELU.replace("0.044715", "0.0447"),
            [50_000],
            [50_000],
            {"scale": 2},
        ),
        (
            SOFTMAX,
            "np.exp(x) / np.cumsum(np.exp(x), -1)[:, -1:]",
            f"1.0005 * ({SOFTMAX})",
            [30, 500],
            [30, 500],
            {},
        ),
        ("x[::-1]", "np.flip(x)", "np.nextafter(x[::-1], 9)", [100], [100], {}),
        (
            "np.floor(x) / 3",
            "np.floor(x) * np.float32(1 / 3)",
            "np.ceil(x - 1) / 3",
            [100],
            [100],
            {"init": "arange"},
        ),
    ],
)
def test_another_correct_formula_passes_and_a_slightly_wrong_one_fails(
    reference, correct, faulty, shape, output, settings
):
    assert status(reference, correct, shape, output, **settings) == "passed"
    assert status(reference, faulty, shape, output, **settings) == "failed"
