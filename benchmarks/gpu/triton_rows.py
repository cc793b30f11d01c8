"""Triton's `dot` in each precision, and the fused kernels of `benchmarks.functions`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import triton
import triton.language as tl

from benchmarks.functions import triton_kernels
from benchmarks.functions.kernel import launcher
from benchmarks.functions.problem import Draw
from benchmarks.functions.samples import PROBLEMS
from benchmarks.gpu.libraries import FLOAT8, described, operands
from benchmarks.gpu.row import LackingError, Machine, Report, Row, gpus_for

INTERPRETER = "Triton's interpreter"
_FUSED = {problem.triton: problem for problem in PROBLEMS if problem.triton}
# From 64 rows on, Hopper uses wgmma.
_SIDE, _DEPTH = 64, 64


@triton.jit
def _product(
    a_ptr, b_ptr, out_ptr, n, k, first,
    side: tl.constexpr, depth: tl.constexpr, mode: tl.constexpr, imprecise_terms: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * side + tl.arange(0, side)[:, None]
    columns = tl.program_id(1) * side + tl.arange(0, side)[None, :]
    total = tl.zeros((side, side), tl.float32)
    for start in range(first, k, depth):
        terms = start + tl.arange(0, depth)
        a = tl.load(a_ptr + rows * k + terms[None, :])
        b = tl.load(b_ptr + columns * k + terms[:, None])
        total = tl.dot(a, b, total, input_precision=mode, max_num_imprecise_acc=imprecise_terms)
    tl.store(out_ptr + rows * n + columns, total)


def _launch_product(a, b, mode=None, imprecise_terms=None, first=0):
    """`b` is column-major, and every size is a multiple of its tile."""
    (m, k), n = a.shape, b.shape[1]
    side, out = min(_SIDE, m), a.new_empty((m, n), dtype=torch.float32)
    _product[m // side, n // side](a, b, out, n, k, first, side, _DEPTH, mode, imprecise_terms)
    return out


def _dot(machine: Machine, row: Row, dtype: str, length: int, one_sign: bool, **options) -> Report:
    def kernel(a, b):
        # The interpreter cannot multiply bfloat16, and misreads float8's subnormals.
        if not machine.is_gpu and dtype in ("bfloat16", FLOAT8):
            a, b = a.float(), b.float()
        return _launch_product(a, b, **options)

    return row.verify(kernel, "matmul", operands(machine, dtype, length, one_sign))


def _simulated_h100(a, b):
    try:
        from mmasim.nv_ptx.sim import WGMMA
    except ImportError:
        raise LackingError("the simulator is missing: pip install mmasim") from None
    name = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float8_e4m3fn: "e4m3"}[a.dtype]
    depth = 32 // a.dtype.itemsize
    unit = WGMMA("Hopper", f"m64n8k{depth}.f32.{name}.{name}")
    total = torch.zeros(len(a), b.shape[1])
    for left, right in zip(a.split(depth, 1), b.split(depth), strict=True):
        total = unit(left, right, total)
    return total


def _bits(machine: Machine, row: Row, dtype: str) -> Report:
    kernel = _launch_product if machine.is_gpu else _simulated_h100
    if not machine.is_gpu:
        row = replace(row, precision={"hardware": "h100"})
    if row.is_fault:
        kernel = partial(_halves_added, kernel)
    return row.verify(kernel, "matmul", operands(machine, dtype, 256, one_sign=False))


def _halves_added(kernel, a, b):
    """As accurate as the sum in order, but with other bits."""
    halves = zip(a.chunk(2, 1), b.T.chunk(2, 1), strict=True)
    return sum(kernel(left.contiguous(), right.contiguous().T) for left, right in halves)


def _fused(machine: Machine, row: Row, name: str, dtype: str, bug: str = "") -> Report:
    problem, device = _FUSED[name], "cuda" if machine.is_gpu else "cpu"
    inputs = {
        key: x.to(device, getattr(torch, dtype) if x.is_floating_point() else x.dtype)
        for key, x in problem.inputs(Draw(0, problem.name)).items()
    }
    kernel = launcher(getattr(triton_kernels, problem.triton), tuple(inputs), bug)
    return row.verify(kernel, problem.reference, inputs, params=problem.params, backward=True)


def _rows() -> Iterator[Row]:
    def dot(dtype, length, one_sign, note="", precision=None, is_fault=False, gpus=None, **options):
        return Row(
            f"Triton dot, {described(dtype, length, one_sign)}{note}",
            partial(_dot, dtype=dtype, length=length, one_sign=one_sign, **options),
            INTERPRETER,
            precision or {},
            is_fault=is_fault,
            architectures=gpus or gpus_for("tf32", dtype),
        )

    yield dot("float32", 1024, False, mode="ieee")
    for data in ((1024, False), (16384, True)):
        yield dot("float32", *data, ", tf32", {"inputs": "tf32"}, mode="tf32")
        yield dot("float32", *data, ", tf32x3", {"inputs": "3xtf32"}, mode="tf32x3")
        yield from (dot(dtype, *data) for dtype in ("float16", "bfloat16"))
    yield dot(FLOAT8, 1024, False)
    # Triton promotes only on Hopper.
    promoted = {"promote_every": _DEPTH}
    yield dot(FLOAT8, 4096, True, ", promoted", promoted, gpus=range(90, 91), imprecise_terms=_DEPTH)
    yield dot("float16", 16384, True, ", first tile dropped", is_fault=True, first=_DEPTH)

    def bits(dtype, note="", gpus=None, is_fault=False):
        return Row(
            f"Triton dot, {described(dtype, 256, False)}{note}",
            partial(_bits, dtype=dtype),
            "mmasim's H100",
            rule="matrix_unit",
            is_fault=is_fault,
            architectures=gpus or gpus_for("tf32"),
        )

    yield from (bits(dtype) for dtype in ("float16", "bfloat16"))
    yield bits(FLOAT8, gpus=range(89, 91))
    yield bits("float16", ", summed in two halves", is_fault=True)

    for name in _FUSED:
        for dtype in ("float32", "float16"):
            run = partial(_fused, name=name, dtype=dtype)
            yield Row(f"Triton {name}, {dtype}, and backward", run, INTERPRETER)
    wrong = partial(_fused, name="RmsNorm", dtype="float32", bug="upstream_in_bfloat16")
    yield Row("Triton RmsNorm, float32, gradient read as bfloat16", wrong, INTERPRETER, is_fault=True)


ROWS = list(_rows())
