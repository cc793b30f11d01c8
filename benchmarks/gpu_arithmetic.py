"""How much of its allowance a correct matrix unit uses, on simulated sums and on recorded outputs.

    python -m benchmarks.gpu_arithmetic [--recorded FOLDER]

The folder has files `<gpu>-<format>.npz`, with the rows `a` and `b` as bit patterns, and `c` and `d` in
float32, where one instruction gave d = dot(a, b) + c.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import ulpwatch
from benchmarks.markdown import table
from benchmarks.quantised.matrix_units import UNITS, unit_sums
from ulpwatch.execution.check import without_diagnosis
from ulpwatch.report.model import Report
from ulpwatch.tensors.dtypes import DTYPES

_LENGTHS = (1024, 8192, 65536)
_BITS = [{"rule": "matrix_unit"}]


def _used(report: Report) -> str:
    return f"{report.checks[0].details['tests'][0]['value']:.2f}" + ("" if report else f" {report.status}")


def _precision(hardware: str, dtype: str) -> dict[str, str]:
    return {"hardware": hardware} | ({"inputs": "tf32"} if dtype == "float32" else {})


def simulated(seed: int) -> str:
    rows, generator = [], torch.Generator().manual_seed(seed)
    for (hardware, dtype), unit in UNITS.items():
        cells = []
        for draw in (torch.rand, torch.randn):
            for length in _LENGTHS:
                a, w = (draw(12, length, generator=generator).to(getattr(torch, dtype)) for _ in range(2))
                out = unit_sums(unit, a, w)[0]
                cells.append(
                    _used(
                        ulpwatch.verify("matmul", {"a": a, "b": w.T}, out, None, _precision(hardware, dtype))
                    )
                )
        rows.append([hardware, dtype, *cells])
    columns = [f"{data} {length:,}" for data in ("uniform", "normal") for length in _LENGTHS]
    return table(["Hardware", "Operands", *columns], rows)


def recorded(folder: Path) -> str:
    rows = []
    for path in sorted(folder.glob("*.npz")):
        hardware, form = path.stem.split("-")
        stored, dtype = np.load(path), "float32" if form == "tf32" else form
        a, b = (stored[name].view(DTYPES[dtype]) for name in "ab")
        inputs = {"a": a[:, None, :], "b": b[:, :, None], "c": stored["c"][:, None, None]}
        auto, bits = (
            ulpwatch.verify(
                "gemm", inputs, stored["d"][:, None, None], None, _precision(hardware, dtype), checks
            )
            for checks in (None, _BITS)
        )
        rows.append([hardware, form, _used(auto), bits.status, bits.checks[0].details["way"]])
    return table(["Hardware", "Operands", "Allowance used", "`matrix_unit`", "Way"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--recorded", type=Path, help="judge this folder, and simulate nothing")
    parser.add_argument("--seed", type=int, default=101)
    options = parser.parse_args()
    with without_diagnosis():
        print(recorded(options.recorded) if options.recorded else simulated(options.seed))


if __name__ == "__main__":
    main()
