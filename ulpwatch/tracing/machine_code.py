"""The formulas of `changes` as loops for LLVM, which need no temporaries. Importing this compiles them.

Each function takes its result, its other arrays, and then its numbers. The arrays are contiguous float64
ones of one size, not empty, and the result may be one of the others. No fast-math flag is set, so the loops
round as NumPy does.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from ulpwatch.jit import compile_main
from ulpwatch.tensors.dtypes import Array

_NOISE = """
    %bits = bitcast double %values to i64
    %mix0 = xor i64 %bits, %seed
    %high0 = lshr i64 %mix0, 30
    %both0 = xor i64 %mix0, %high0
    %mix1 = mul i64 %both0, u0xBF58476D1CE4E5B9
    %high1 = lshr i64 %mix1, 27
    %both1 = xor i64 %mix1, %high1
    %mix2 = mul i64 %both1, u0x94D049BB133111EB
    %whole = sitofp i64 %mix2 to double
    %hash = fmul double %whole, 0x3C00000000000000  ; 2**-63

    %limit = fmul double %bound, %own
    %finite_limit = call double @finite(double %limit)
    %error = fmul double %hash, %finite_limit
    %scattered = fadd double %values, %error

    %is_zero = fcmp oeq double %values, 0.0
    %unit = call double @llvm.copysign.f64(double 1.0, double %values)
    %sign = select i1 %is_zero, double 0.0, double %unit
    %outwards = fmul double %factor, %sign
    %lean = fadd double %offset, %outwards
    %shift = fmul double %lean, %shared
    %finite_shift = call double @finite(double %shift)
    %result = fadd double %scattered, %finite_shift
"""
_ROUNDING = """
    %scaled = fmul double %values, %scale
    %bits = bitcast double %scaled to i64
    %step = shl i64 1, %dropped
    %kept = lshr i64 %bits, %dropped
    %odd = and i64 %kept, 1
    %half = lshr i64 %step, 1
    %under_half = sub i64 %half, 1
    %carry = add i64 %odd, %under_half
    %carried = add i64 %bits, %carry
    %mask = sub i64 0, %step
    %cut = and i64 %carried, %mask
    %normal = bitcast i64 %cut to double

    ; A sum with 2**52 subnormal steps is rounded to a whole step.
    %size = call double @llvm.fabs.f64(double %scaled)
    %large = fmul double %subnormal_step, 0x4330000000000000
    %sum = fadd double %size, %large
    %steps = fsub double %sum, %large
    %subnormal = call double @llvm.copysign.f64(double %steps, double %scaled)

    %is_normal = fcmp oge double %size, %smallest_normal
    %rounded = select i1 %is_normal, double %normal, double %subnormal
    %result = fdiv double %rounded, %scale
"""
_LOOP = """
declare double @llvm.fabs.f64(double)
declare double @llvm.copysign.f64(double, double)

define internal double @finite(double %x) alwaysinline {{
    %size = call double @llvm.fabs.f64(double %x)
    %is_finite = fcmp olt double %size, 0x7FF0000000000000
    %kept = select i1 %is_finite, double %x, double 0.0
    ret double %kept
}}

define void @main(i64 %count, {parameters}) {{
start:
    br label %loop
loop:
    %at = phi i64 [0, %start], [%next, %loop]
    {loads}
    {body}
    %place = getelementptr double, ptr %out, i64 %at
    store double %result, ptr %place, !llvm.access.group !0
    %next = add i64 %at, 1
    %is_done = icmp eq i64 %next, %count
    br i1 %is_done, label %end, label %loop, !llvm.loop !1
end:
    ret void
}}

; No pass of the loop depends on another, even if it works in place.
!0 = distinct !{{}}
!1 = distinct !{{!1, !{{!"llvm.loop.parallel_accesses", !0}}}}
"""
_LOAD = """
    %{0}.place = getelementptr double, ptr %{0}.array, i64 %at
    %{0} = load double, ptr %{0}.place, !llvm.access.group !0
"""


def _compiled(body: str, arrays: list[str], integer: str, floats: list[str]) -> Callable[..., None]:
    """The names are those of the parameters that `body` turns into %result."""
    parameters = ["ptr %out", *(f"ptr %{x}.array" for x in arrays), f"i64 %{integer}"]
    parameters += [f"double %{x}" for x in floats]
    loads = "".join(map(_LOAD.format, arrays))
    assembly = _LOOP.format(parameters=", ".join(parameters), loads=loads, body=body)
    types = [*[ctypes.c_void_p] * (1 + len(arrays)), ctypes.c_uint64, *[ctypes.c_double] * len(floats)]
    each = compile_main(assembly, [ctypes.c_int64, *types], vectorise=True)

    def call(out: Array, *others: Any) -> None:
        addresses = [x.ctypes.data for x in (out, *others[: len(arrays)])]
        each(out.size, *addresses, *others[len(arrays) :])

    return call


add_noise = _compiled(_NOISE, ["values", "own", "shared"], "seed", ["bound", "offset", "factor"])
round_scaled = _compiled(_ROUNDING, ["values"], "dropped", ["scale", "smallest_normal", "subnormal_step"])
