"""SiLU and GELU, and their gradients, in float32.

A product is fused with a sum only where aten's compiled kernel has it so, and the results then have
its bits. Each gradient takes the incoming gradient and the input.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from cutlass import Float32, cute

from native_cutedsl.ptx import rounded

_ROOT_OF_HALF = math.sqrt(0.5)
_DENSITY_AT_0 = 1 / math.sqrt(2 * math.pi)
# The approximate GELU takes the tanh of `_SLOPE * (x + _CUBIC * x**3)`.
_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _product(*factors: Any) -> Float32:
    """From left to right, rounded at each step."""
    return reduce(lambda a, b: rounded("mul", a, b), map(Float32, factors))


def _silu(x: Float32) -> Float32:
    return rounded("div", x, 1.0 + cute.math.exp(-x))


def _silu_backward(grad: Float32, x: Float32) -> Float32:
    sigmoid = rounded("rcp", 1.0 + cute.math.exp(-x))
    return _product(grad, sigmoid, rounded("fma", x, 1.0 - sigmoid, 1))


def _erf(x: Float32) -> Float32:
    return cute.math.erf(_product(x, _ROOT_OF_HALF))


def _gelu(x: Float32) -> Float32:
    return _product(x, 0.5, 1.0 + _erf(x))


def _gelu_backward(grad: Float32, x: Float32) -> Float32:
    slope = _product(cute.math.exp(_product(x, -0.5, x)), _DENSITY_AT_0, x)
    return _product(grad, rounded("fma", 1.0 + _erf(x), 0.5, slope))


def _tanh(x: Float32) -> Float32:
    return cute.math.tanh(_product(rounded("fma", _product(x, x, x), _CUBIC, x), _SLOPE))


def _tanh_gelu(x: Float32) -> Float32:
    return _product(x, 0.5, 1.0 + _tanh(x))


def _tanh_gelu_backward(grad: Float32, x: Float32) -> Float32:
    tanh = _tanh(x)
    inner_slope = _product(rounded("fma", _product(x, x), _product(3, _CUBIC), 1), _SLOPE)
    slope = _product(x, 0.5, rounded("fma", -tanh, tanh, 1), inner_slope)
    return _product(grad, rounded("fma", 1.0 + tanh, 0.5, slope))


ACTIVATIONS: dict[str, Callable[..., Float32]] = {
    "silu": _silu,
    "silu_backward": _silu_backward,
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "tanh_gelu": _tanh_gelu,
    "tanh_gelu_backward": _tanh_gelu_backward,
}
