"""NVIDIA's libraries, as PyTorch calls them: cuBLAS, cuDNN and the fused attention kernels."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.functions.kernel import tf32
from benchmarks.gpu.row import LackingError, Machine, Report, Row, gpus_for, since

HALVES = ("float16", "bfloat16")
FLOAT8 = "float8_e4m3fn"
ROUNDED = "PyTorch CPU, operands rounded"


def operands(machine: Machine, dtype: str, length: int, one_sign: bool) -> dict[str, torch.Tensor]:
    side, length = machine.size(128, 32), machine.size(length, 256)
    return {
        "a": machine.draw("a", (side, length), dtype, one_sign),
        # Column-major, as float8 units demand.
        "b": machine.draw("b", (side, length), dtype, one_sign).T,
    }


def described(dtype: str, length: int, one_sign: bool) -> str:
    return f"{dtype.removesuffix('_e4m3fn')}, K={length}{', one sign' * one_sign}"


def _set_modes(use_tf32: bool = False, narrow_partials: bool = False) -> None:
    """Sets them all, since the rows share a process."""
    matmul = torch.backends.cuda.matmul
    matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "tf32" if use_tf32 else "ieee"
    matmul.allow_fp16_reduced_precision_reduction = narrow_partials
    matmul.allow_bf16_reduced_precision_reduction = narrow_partials


def _as_read(x: torch.Tensor, use_tf32: bool) -> torch.Tensor:
    """A CPU has no tf32 mode, so its stand-in rounds the operands."""
    return tf32(x) if use_tf32 and x.is_cpu else x


def _matmul(
    machine: Machine, row: Row, dtype: str, length: int, one_sign: bool, use_tf32=False, wide=False, dropped=0
) -> Report:
    _set_modes(use_tf32, narrow_partials="partials" in row.precision)

    def kernel(a, b):
        a, b = _as_read(a[:, dropped:], use_tf32), _as_read(b[dropped:], use_tf32)
        if not wide:
            return a @ b
        return torch.mm(a, b, out_dtype=torch.float32) if machine.is_gpu else a.float() @ b.float()

    return row.verify(kernel, "matmul", operands(machine, dtype, length, one_sign))


def _linear(machine: Machine, row: Row, dtype: str) -> Report:
    _set_modes()
    inputs = operands(machine, dtype, 1024, one_sign=False)
    inputs["bias"] = 8 * machine.draw("bias", inputs["b"].shape[1:], dtype)
    return row.verify(lambda a, b, bias: torch.addmm(bias, a, b), _affine, inputs, backward=True)


def _affine(a, b, bias):
    return a @ b + bias


def _scaled_mm(machine: Machine, row: Row, length: int, one_sign: bool, fast: bool) -> Report:
    def kernel(a, b):
        one = torch.ones((), device=a.device)
        return torch._scaled_mm(a, b, one, one, out_dtype=torch.float32, use_fast_accum=fast)

    if row.is_fault and not machine.is_gpu:
        raise LackingError("a CPU has no fast accumulation")
    return row.verify(kernel, "matmul", operands(machine, FLOAT8, length, one_sign))


def _cublas_rows() -> Iterator[Row]:
    def product(dtype, length, one_sign, note="", precision=None, is_fault=False, **options):
        use_tf32 = options.get("use_tf32")
        return Row(
            f"cuBLAS {described(dtype, length, one_sign)}{note}",
            partial(_matmul, dtype=dtype, length=length, one_sign=one_sign, **options),
            ROUNDED if use_tf32 else Row.stand_in,
            precision or {},
            is_fault=is_fault,
            architectures=gpus_for("tf32" if use_tf32 else dtype),
        )

    for data in ((1024, False), (16384, True)):
        yield product("float32", *data)
        yield product("float32", *data, ", tf32", {"inputs": "tf32"}, use_tf32=True)
        for dtype in HALVES:
            yield product(dtype, *data)
            yield product(dtype, *data, ", 16-bit split sums", {"partials": dtype})
    for dtype in HALVES:
        # A 16-bit output would hide what the matrix unit loses.
        yield product(dtype, 65536, True, ", float32 output", wide=True)
        run = partial(_linear, dtype=dtype)
        yield Row(f"cuBLAS {dtype} with a bias, and backward", run, architectures=gpus_for(dtype))
    yield product("float32", 1024, False, ", tf32 undeclared", is_fault=True, use_tf32=True)
    yield product("float16", 1024, False, ", 16 terms dropped", is_fault=True, dropped=16)
    yield product("float16", 16384, True, ", 64 terms dropped", is_fault=True, wide=True, dropped=64)

    # cuBLAS does not say how often it promotes. CUTLASS and DeepGEMM do so every 128 terms.
    promoted = {"promote_every": 128}
    for length, one_sign in ((1024, False), (4096, True)):
        what = f"cuBLAS {described(FLOAT8, length, one_sign)}"
        run = partial(_scaled_mm, length=length, one_sign=one_sign)
        yield Row(what, partial(run, fast=False), precision=promoted, architectures=since(89))
        yield Row(f"{what}, fast accumulation", partial(run, fast=True), architectures=since(89))
    yield Row(
        "cuBLAS float8, K=4096, one sign, promotion left out",
        partial(_scaled_mm, length=4096, one_sign=True, fast=True),
        precision=promoted,
        is_fault=True,
        # Later GPUs sum float8 about as well as float32 does.
        architectures=range(89, 91),
    )


def _convolution(
    machine: Machine, row: Row, dtype: str, stride=1, use_tf32=False, backward=False, edge="constant"
) -> Report:
    _set_modes(use_tf32)
    side, channels = machine.size(28, 6), machine.size(64, 8)
    inputs = {
        "x": machine.draw("x", (2, side, side, channels), dtype),
        "weight": machine.draw("weight", (channels, 3, 3, channels), dtype),
        "bias": 8 * machine.draw("bias", (channels,), dtype),
    }

    def kernel(x, weight, bias):
        x, weight = (_as_read(each, use_tf32).permute(0, 3, 1, 2) for each in (x, weight))
        return functional.conv2d(functional.pad(x, [1] * 4, edge), weight, bias, stride).permute(0, 2, 3, 1)

    params = {"pad": [1] * 4, "stride": [stride] * 2}
    return row.verify(kernel, "conv2d", inputs, params=params, backward=backward)


def _cudnn_rows() -> Iterator[Row]:
    def row(note, dtype, precision=None, is_fault=False, **options):
        use_tf32 = options.get("use_tf32")
        return Row(
            f"cuDNN 3x3 convolution, {dtype}{note}",
            partial(_convolution, dtype=dtype, **options),
            ROUNDED if use_tf32 else Row.stand_in,
            precision or {},
            is_fault=is_fault,
            architectures=gpus_for("tf32" if use_tf32 else dtype),
        )

    # cuDNN is free to choose Winograd, but only at a stride of 1.
    yield row("", "float32", {"algorithm": "winograd"})
    yield row(", stride 2", "float32", stride=2)
    yield row(", tf32", "float32", {"inputs": "tf32"}, use_tf32=True)
    for dtype in HALVES:
        yield row("", dtype)
        yield row(", stride 2, and backward", dtype, stride=2, backward=True)
    yield row(", padded with its edge", "float16", is_fault=True, edge="replicate")


def _attention(machine: Machine, row: Row, backend: str, dtype: str, backward: bool, scale=None) -> Report:
    _set_modes()
    shape = (1, machine.size(1 if backward else 4, 1), machine.size(320, 24), 64)
    inputs = {name: machine.draw(name, shape, dtype) for name in "qkv"}
    if not machine.is_gpu and backend != "MATH":
        backend = "FLASH_ATTENTION"

    def kernel(q, k, v):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)

    try:
        return row.verify(kernel, "attention", inputs, params={"causal": True}, backward=backward)
    except RuntimeError as error:
        # From Ampere on, PyTorch has every backend, so a refusal is the row's mistake.
        if "No available kernel" in str(error) and machine.architecture < 80:
            raise LackingError("PyTorch has no such kernel for this GPU") from None
        raise


def _attention_rows() -> Iterator[Row]:
    backends = {
        "flash": ("FLASH_ATTENTION", HALVES),
        "memory-efficient": ("EFFICIENT_ATTENTION", ("float32", *HALVES)),
        "cuDNN": ("CUDNN_ATTENTION", HALVES),
        "unfused": ("MATH", ("float32", *HALVES)),
    }
    for name, (backend, dtypes) in backends.items():
        for dtype in dtypes:
            # The memory-efficient kernel multiplies float32 on the matrix units.
            precision = {"inputs": "3xtf32"} if (name, dtype) == ("memory-efficient", "float32") else {}
            for backward in (False, True):
                yield Row(
                    f"{name} attention, {dtype}{', and backward' * backward}",
                    partial(_attention, backend=backend, dtype=dtype, backward=backward),
                    f"PyTorch CPU, {'unfused' if name == 'unfused' else 'flash'}",
                    precision,
                    architectures=gpus_for(dtype),
                )
    wrong = partial(_attention, backend="EFFICIENT_ATTENTION", dtype="float16", backward=False)
    what = "memory-efficient attention, float16, scale 2% high"
    yield Row(what, partial(wrong, scale=1.02 / 8), "PyTorch CPU, flash", is_fault=True)


ROWS = [*_cublas_rows(), *_cudnn_rows(), *_attention_rows()]
