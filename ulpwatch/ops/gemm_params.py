"""A GEMM's parameters and operands: what they mean, which fit together, and the epilogue's activations."""

import cmath
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ulpwatch.error_model.budget import Budget
from ulpwatch.error_model.precision import Arithmetic, Precision
from ulpwatch.error_model.primitives import approximate_tanh_noise, exp_error, sigmoid_noise
from ulpwatch.errors import InputError, unknown
from ulpwatch.ops.activations import Gelu, sigmoid, swish_error
from ulpwatch.ops.base import Op, Types, broadcast
from ulpwatch.tensors.arrays import asarray
from ulpwatch.tensors.dtypes import DTYPES, Array, DType, Shape, Tensors, is_complex, is_integer, part_dtype
from ulpwatch.validation import AnyCase, Finite

_GELU = Gelu(approximate="tanh")

ROWS, COLUMNS = -2, -1
SCALES = ("scale_a", "scale_b", "scale_c", "scale_d")
VECTORS = (*SCALES, "alpha_vec", "bias")

ComputeName = Literal["float64", "float32", "float16", "bfloat16", "int32", "complex64", "complex128"]


@dataclass(frozen=True)
class Activation:
    """An activation in float64. `function` takes x, p and q; `arguments` says how many of p and q count."""

    function: Callable[[Array, float, float], Array]
    arguments: int = 0
    # The error of evaluating it, from x, the result and p. None if it only selects or multiplies.
    error: Callable[[Array, Array, float, Arithmetic], Array] | None = None

    def budget(self, x: Array, incoming: Budget, p: float, q: float, arithmetic: Arithmetic) -> Budget:
        """The error of the result, where x is already off by `incoming`."""
        result, noise = self.function(x, p, q), incoming.noise
        # Differences over the whole allowance, since a slope would miss a kink or a jump within it.
        below, above = (np.abs(self.function(x + shift * noise, p, q) - result) for shift in (-2, 2))
        slope = np.where(noise > 0, np.maximum(below, above) / (2 * noise), 0.0)
        arguments_error = 2 * arithmetic.u * np.abs(result) if self.arguments else 0.0
        own = self.error(x, result, p, arithmetic) if self.error else 0.0
        return incoming.times(slope) + Budget(arithmetic=arguments_error + own)


def _clamp(x: Array, p: float, q: float) -> Array:
    # Not np.clip: as with C++'s min and max, NaN gives p.
    capped = np.minimum(x, q)
    return np.where(capped > p, capped, p)


def _dgelu(x: Array, p: float, q: float) -> Array:
    inner = 0.0356774 * x**3 + 0.797885 * x
    return asarray(0.5 * np.tanh(inner) + (0.0535161 * x**3 + 0.398942 * x) / np.cosh(inner) ** 2 + 0.5)


def _tanh_error(x: Array, result: Array, p: float, arithmetic: Arithmetic) -> Array:
    # The fast form's error is a share of q, which is the result over tanh(p x).
    size = np.abs(result) / np.maximum(np.abs(np.tanh(p * x)), 1e-300) if arithmetic.fast_math else result
    own = arithmetic.u + approximate_tanh_noise(arithmetic)
    return asarray(arithmetic.function_error * np.abs(size) + own * np.abs(result))


def _gelu_error(x: Array, result: Array, p: float, arithmetic: Arithmetic) -> Array:
    return _GELU.error(x, result, arithmetic)


def _dgelu_error(x: Array, result: Array, p: float, arithmetic: Arithmetic) -> Array:
    # Its terms are near 1/2 and cancel, so the error is absolute. Kernels get 1 / cosh^2 as 1 - tanh^2.
    from_tanh = approximate_tanh_noise(arithmetic) * (
        0.5 + 2 * np.abs(0.0535161 * x**3 + 0.398942 * x) * (np.abs(x) < 5)
    )
    return asarray(arithmetic.function_error * (1 + np.abs(result)) + from_tanh)


GEMM_ACTIVATIONS = {
    "none": Activation(lambda x, p, q: x),
    "abs": Activation(lambda x, p, q: np.abs(x)),
    "relu": Activation(lambda x, p, q: np.where(x > 0, x, 0.0)),
    "leaky_relu": Activation(lambda x, p, q: np.where(x > 0, x, p * x), 1),
    "clipped_relu": Activation(lambda x, p, q: np.where(x > p, np.minimum(x, q), min(0.0, q)), 2),
    "clamp": Activation(_clamp, 2),
    "sigmoid": Activation(
        lambda x, p, q: sigmoid(x), 0, lambda x, y, p, arithmetic: sigmoid_noise(x, y, arithmetic)
    ),
    "silu": Activation(
        lambda x, p, q: x * sigmoid(x), 0, lambda x, y, p, arithmetic: swish_error(x, 1, arithmetic)
    ),
    "tanh": Activation(lambda x, p, q: q * np.tanh(p * x), 2, _tanh_error),
    "exp": Activation(
        lambda x, p, q: np.exp(x),
        0,
        lambda x, y, p, arithmetic: exp_error(x, arithmetic) * y + arithmetic.underflow,
    ),
    "gelu": Activation(lambda x, p, q: _GELU.function(x), 0, _gelu_error),
    "gelu_scaling": Activation(
        lambda x, p, q: p * _GELU.function(x),
        1,
        lambda x, y, p, arithmetic: _GELU.error(p * x, y, arithmetic),
    ),
    "dgelu": Activation(_dgelu, 0, _dgelu_error),
}


def _as_complex(value: Any) -> complex:
    try:
        if isinstance(value, Mapping):
            number = complex(**value)
        else:
            number = complex(value.replace(" ", "") if isinstance(value, str) else asarray(value).item())
    except (TypeError, ValueError, OverflowError):
        raise InputError(f'expected a number, such as 2 or "1+2j", got {value!r:.60}') from None
    if not cmath.isfinite(number):
        raise InputError(f"expected a finite number, got {value!r:.60}")
    return number


def _known_activation(name: str) -> str:
    if name not in GEMM_ACTIVATIONS:
        raise InputError(unknown("activation", name, GEMM_ACTIVATIONS))
    return name


Number = Annotated[complex, BeforeValidator(_as_complex)]


class GemmParams(Op):
    """The parameters of `gemm`. Matrices are [batch, rows, cols] or [rows, cols]; a batch of 1 is shared."""

    inputs: ClassVar[tuple[str, ...]] = ("a", "b")
    optional_inputs: ClassVar[tuple[str, ...]] = ("c", *VECTORS)
    polynomial: ClassVar[bool] = True
    side_inputs: ClassVar[tuple[str, ...]] = ("c", *VECTORS)
    saturates: ClassVar[bool] = True
    list_params: ClassVar[tuple[str, ...]] = ("activation_args",)

    trans_a: bool = False
    trans_b: bool = False
    conj_a: bool = False
    conj_b: bool = False
    alpha: Number = 1 + 0j
    beta: Number | None = None
    compute_dtype: Annotated[ComputeName, AnyCase] | None = None
    activation: Annotated[str, AnyCase, AfterValidator(_known_activation)] = "none"
    activation_args: Annotated[tuple[Finite, ...], Field(max_length=2)] = ()
    vector_axis: Annotated[Literal["m", "n"], AnyCase] = "m"
    fast_path: bool = True

    @model_validator(mode="after")
    def _check_activation_args(self) -> Self:
        needed = GEMM_ACTIVATIONS[self.activation].arguments
        if len(self.activation_args) < needed:
            raise InputError(f"{self.activation} needs {['[p]', '[p, q]'][needed - 1]}", "activation_args")
        return self

    def output_shape(self, types: Types) -> Shape:
        shape = self.product_shape(types["a"].shape, types["b"].shape)
        if "c" in types and types["c"].shape not in (shape, (1,) * (len(shape) - 2) + shape[-2:]):
            raise InputError(f"the shape must be {list(shape)}, got {list(types['c'].shape)}", "c")
        if "c" not in types and self.beta:
            raise InputError("gemm needs the input 'c' unless beta is 0")
        for name in VECTORS:
            if name in types:
                self._check_vector(name, types[name].shape, shape)
        self._check_dtypes(types)
        return shape

    def product_shape(self, a: Shape, b: Shape) -> Shape:
        if len(a) == len(b) and len(a) in (2, 3):
            m, k = a[-2:][:: -1 if self.trans_a else 1]
            depth, n = b[-2:][:: -1 if self.trans_b else 1]
            if k == depth:
                return (*broadcast(a[:-2], b[:-2], "the batch shapes"), m, n)
        raise InputError(
            f"gemm needs a [batch, {'K, M' if self.trans_a else 'M, K'}] and "
            f"b [batch, {'N, K' if self.trans_b else 'K, N'}], got {list(a)} and {list(b)}"
        )

    def dot_length(self, types: Types) -> int:
        return types["a"].shape[ROWS if self.trans_a else COLUMNS]

    def precision(self, types: Types, declared: Precision) -> Precision:
        return declared.model_copy(update={"accumulate": part_dtype(self.compute_type(types, declared)).name})

    def compute_type(self, types: Types, precision: Precision) -> DType:
        name = self.compute_dtype or precision.accumulate or self._default_compute_type(types)
        real = part_dtype(DTYPES[name])
        if precision.accumulate not in (None, real.name):
            raise InputError(f"compute_dtype is {name}, but precision.accumulate is {precision.accumulate}")
        if is_integer(real) and not self._keeps_integers(types):
            raise InputError(
                "to compute in int32, gemm needs integer inputs, whole alpha, beta and activation_args, "
                "and an activation that keeps integers whole"
            )
        if not any(is_complex(tensor.dtype) for tensor in types.values()):
            return real
        if real.name not in ("float32", "float64"):
            raise InputError(f"a complex gemm cannot compute in {name}")
        return np.dtype(f"c{2 * real.itemsize}")

    def scalars(self, types: Types) -> dict[str, Any]:
        p, q = self.arguments
        flags = {name: getattr(self, name) for name in ("trans_a", "trans_b", "conj_a", "conj_b")}
        scalars = {**flags, "activation_p": p, "activation_q": q}
        whole = (self.compute_dtype or self._default_compute_type(types)) == "int32"
        for name, value in (("alpha", self.alpha), ("beta", self.beta_given("c" in types))):
            scalars |= {f"{name}_real": value.real, f"{name}_imag": value.imag}
            if not value.imag:
                scalars[name] = int(value.real) if whole else value.real
        return scalars

    @property
    def arguments(self) -> tuple[float, float]:
        p, q, *_ = (*self.activation_args, 0.0, 0.0)
        return p, q

    def beta_given(self, has_c: bool) -> complex:
        """`beta`, which defaults to 1 if there is a `c` and to 0 otherwise."""
        return complex(has_c) if self.beta is None else self.beta

    def matrices(self, x: Tensors) -> tuple[Array, Array]:
        """a as [..., M, K] and b as [..., K, N], not yet conjugated."""
        return x["a"].mT if self.trans_a else x["a"], x["b"].mT if self.trans_b else x["b"]

    def aligned(self, x: Tensors) -> dict[str, Array]:
        """c and the vectors, each shaped to broadcast against the output."""
        vectors = {
            name: np.expand_dims(np.atleast_1d(x[name]), COLUMNS if self._axis(name) == ROWS else ROWS)
            for name in VECTORS
            if name in x
        }
        return vectors | ({"c": x["c"]} if "c" in x else {})

    def _axis(self, vector: str) -> int:
        chosen = ROWS if self.vector_axis == "m" else COLUMNS
        return {"scale_a": ROWS, "scale_b": COLUMNS}.get(vector, chosen)

    def _check_vector(self, name: str, given: Shape, output: Shape) -> None:
        allowed: list[Shape] = [(), (1,)] if name in SCALES else []
        if name not in ("scale_c", "scale_d"):
            length = output[self._axis(name)]
            allowed += [(length,), (1,) * (len(output) - 2) + (length,), (*output[:-2], length)]
        if given not in allowed:
            choices = " or ".join(str(list(shape)) for shape in dict.fromkeys(allowed))
            raise InputError(f"the shape must be {choices}, got {list(given)}", name)

    def _check_dtypes(self, types: Types) -> None:
        for name, tensor in types.items():
            if is_integer(tensor.dtype) and not np.can_cast(tensor.dtype, np.int32):
                raise InputError(f"gemm takes integers that fit int32, not {tensor.dtype.name}", name)
        if any(is_complex(tensor.dtype) for tensor in types.values()):
            if self.activation != "none":
                raise InputError(f"the activation {self.activation} takes real numbers")
        elif self.alpha.imag or self.beta_given(False).imag or "complex" in (self.compute_dtype or ""):
            raise InputError("a complex alpha, beta or compute_dtype needs complex inputs")

    def _default_compute_type(self, types: Types) -> str:
        if self._keeps_integers(types):
            return "int32"
        return "float64" if any(part_dtype(types[name].dtype) == np.float64 for name in "ab") else "float32"

    def _keeps_integers(self, types: Types) -> bool:
        activation = GEMM_ACTIVATIONS[self.activation]
        numbers = [self.alpha.real, self.beta_given(False).real, *self.arguments[: activation.arguments]]
        return (
            all(is_integer(tensor.dtype) for tensor in types.values())
            and all(number.is_integer() and abs(number) < 2**31 for number in numbers)
            and activation.error is None
        )
