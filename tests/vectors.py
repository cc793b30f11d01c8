import json
from pathlib import Path

import numpy as np
import pytest

from ulpwatch.tensors.dtypes import DTYPES

FOLDER = Path(__file__).parent / "data" / "vectors"


def decode(value):
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "bits" not in value:
        return {key: decode(item) for key, item in value.items()}
    dtype = DTYPES[value["dtype"]]
    width = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
    return np.array(value["bits"], f"u{width}").view(dtype).reshape(value["shape"])


def load(*names):
    return [
        case for name in names for case in decode(json.loads((FOLDER / f"{name}.json").read_text())["cases"])
    ]


def each_case(*names):
    return pytest.mark.parametrize("case", load(*names), ids=lambda case: case["name"])


def answer(case, mode):
    return {**case["expected"], **(case.get("strict", {}) if mode == "strict" else {})}


def assert_figure(reported, expected, rel, absolute=0):
    if expected is None:
        assert reported is None
    else:
        assert float(reported) == pytest.approx(float(expected), rel=rel, abs=absolute, nan_ok=True)
