"""The taps of one position along one dim, for each kind of window and for its transpose.

An input's transposed taps are the outputs whose forward taps include it, found with the forward
op's own arithmetic. So a gradient goes exactly where the value came from.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.ptx import compute, divide, larger, leading_zeros, select, smaller
from native_ops_image.spec import (
    ADAPTIVE,
    BY_TAPS,
    CUBIC,
    LINEAR,
    NEAREST,
    REFLECT,
    REPLICATE,
    SLOPE_BITS,
    STRIDED,
    Table,
    Window,
)

_CUBIC = -0.75  # the parameter of Keys' cubic convolution, as aten has it


class TabledDim(NamedTuple):
    window: Window
    table: Any
    """Its `Table`. This and `scale` are needed only for resizing."""
    scale: Any


class Taps(NamedTuple):
    number: Any
    tap: Callable[[Int32], tuple[Int32, Any]]
    """A tap's position in the source, and its weight."""
    divisor: Any = 1


Describe = Callable[[TabledDim, Int32], Taps]


def estimate(table: Table, target: Int32) -> Int32:
    """The target's position times the slope, rounded down by less than two."""
    return Int32((Int64(target) * table.slope) >> SLOPE_BITS)


def _clamped(window: Window, position: Int32) -> Int32:
    return smaller(larger(position, Int32(0)), window.inputs - 1)


def _run(first: Int32, stop: Int32, weight: Callable[[Int32], Any] = lambda _: 1.0) -> Taps:
    return Taps(larger(stop - first, Int32(0)), lambda k: (first + k, weight(first + k)))


def _ceil_div(a: Int32, b: Int32) -> Int32:
    """0 for a negative `a`."""
    return divide(larger(a, Int32(0)) + b - 1, b)[0]


# Resizing


def _interpolation(kind: int, dim: TabledDim, output: Int32) -> tuple[Int32, list[Any]]:
    """The first position, which may lie outside the input, and the weights from there on."""
    half = 0.5 * Float32(dim.window.is_centred)
    if kind == NEAREST:
        source = compute("mul.rn.f32", Float32, Float32(output) + half, dim.scale)
        return Int32(source), [1.0]
    source = cute.math.fma(dim.scale, Float32(output) + half, -half)  # as aten's compiler fuses it
    if kind == LINEAR:
        source = select(source < 0.0, 0.0, source)
    whole = compute("cvt.rmi.f32.f32", Float32, source)
    t = source - whole
    if kind == LINEAR:
        return Int32(whole), [1.0 - t, t]
    return Int32(whole) - 1, [_far(t + 1.0), _near(t), _near(1.0 - t), _far((1.0 - t) + 1.0)]


def _near(distance: Float32) -> Float32:
    inner = cute.math.fma(Float32(_CUBIC + 2), distance, Float32(-_CUBIC - 3))
    return cute.math.fma(inner * distance, distance, Float32(1))


def _far(distance: Float32) -> Float32:
    total = Float32(_CUBIC)
    for factor in -5, 8, -4:
        total = cute.math.fma(total, distance, Float32(factor * _CUBIC))
    return total


def _resized(kind: int, dim: TabledDim, output: Int32) -> Taps:
    first, weights = _interpolation(kind, dim, output)

    def tap(k: Int32) -> tuple[Int32, Float32]:
        weight = Float32(weights[0])
        for later in range(1, len(weights)):
            weight = select(k == later, weights[later], weight)
        return _clamped(dim.window, first + k), weight

    return Taps(len(weights), tap)


def _resized_transposed(kind: int, dim: TabledDim, position: Int32) -> Taps:
    def inputs_of(output: Int32) -> list[tuple[Int32, Any]]:
        first, weights = _interpolation(kind, dim, output)
        return [(_clamped(dim.window, first + k), weight) for k, weight in enumerate(weights)]

    near = estimate(dim.table, position)
    first, stop = first_failures(
        larger(near - dim.table.before, Int32(0)),
        smaller(near + dim.table.after + 3, dim.window.outputs),
        lambda output: inputs_of(output)[-1][0] < position,
        lambda output: inputs_of(output)[0][0] <= position,
    )

    def tap(k: Int32) -> tuple[Int32, Float32]:
        # Odd positions go backwards, so that neighbours read the outputs that they share together.
        output = select((position & 1) == 0, first + k, stop - 1 - k)
        weights = (select(at == position, Float32(w), 0.0) for at, w in inputs_of(output))
        return output, sum(weights, Float32(0))

    return Taps(stop - first, tap)


def first_failures(low: Int32, high: Int32, *tests: Callable[[Int32], Boolean]) -> list[Int32]:
    """Binary searches, side by side. Each test holds up to some position, and fails from there."""

    def step(bits: list[Int32], found: list[Int32]) -> list[Int32]:
        trials = [each + (Int32(1) << (31 - bits[0])) for each in found]
        return [
            select((trial <= high) & holds(trial - 1), trial, each)
            for each, trial, holds in zip(found, trials, tests, strict=True)
        ]

    return sweep(Walk(leading_zeros(high - low), Int32(32), Int32(1)), step, [low] * len(tests))


# Pooling


def _strided(dim: TabledDim, output: Int32) -> Taps:
    window = dim.window
    start = output * window.stride - window.padding
    skipped = _ceil_div(-start, window.dilation)
    count = smaller(_ceil_div(window.inputs - start, window.dilation), window.length) - skipped
    first = start + skipped * window.dilation
    return Taps(count, lambda k: (first + k * window.dilation, 1.0), _divisor(window, start))


def _divisor(window: Window, start: Int32) -> Int32:
    margin = select(window.divisor == BY_TAPS, 0, window.padding)
    counted = smaller(start + window.length, window.inputs + margin) - larger(start, -margin)
    return select(window.divisor > 0, window.divisor, counted)


def _strided_transposed(dim: TabledDim, position: Int32) -> Taps:
    """With dilation, also the windows that step over it: only max pooling has those."""
    window = dim.window
    padded = position + window.padding
    first = _ceil_div(padded - (window.length - 1) * window.dilation, window.stride)
    stop = smaller(divide(padded, window.stride)[0] + 1, window.outputs)
    return _run(
        first, stop, lambda at: 1.0 / Float32(_divisor(window, at * window.stride - window.padding))
    )


def _share(part: Int32, parts: Int32, whole: Int32) -> tuple[Int32, Int32]:
    """The positions of `whole` that overlap one of so many equal parts."""
    return divide(part * whole, parts)[0], _ceil_div((part + 1) * whole, parts)


def _adaptive(dim: TabledDim, output: Int32) -> Taps:
    first, stop = _share(output, dim.window.outputs, dim.window.inputs)
    return _run(first, stop)._replace(divisor=stop - first)


def _adaptive_transposed(dim: TabledDim, position: Int32) -> Taps:
    first, stop = _share(position, dim.window.inputs, dim.window.outputs)
    return _run(first, stop, lambda output: 1.0 / Float32(_adaptive(dim, output).divisor))


# Padding


def _reflected(dim: TabledDim, output: Int32) -> Taps:
    position, last = output - dim.window.padding, dim.window.inputs - 1
    return Taps(1, lambda _: (smaller(larger(position, -position), 2 * last - position), 1.0))


def _reflected_transposed(dim: TabledDim, position: Int32) -> Taps:
    """Its mirror image before the input, itself, and its mirror image after: those that exist."""
    window, last = dim.window, dim.window.inputs - 1
    outputs = [at + window.padding for at in (-position, position, 2 * last - position)]
    is_inside = [(output >= 0) & (output < window.outputs) for output in outputs]
    has_first, has_second = is_inside[0] & (position > 0), is_inside[1]
    counts = [
        select(has, Int32(1), 0)
        for has in (has_first, has_second, is_inside[2] & (position < last))
    ]

    def tap(k: Int32) -> tuple[Int32, float]:
        later = select(k < counts[0] + counts[1], outputs[1], outputs[2])
        return select(k < counts[0], outputs[0], later), 1.0

    return Taps(sum(counts), tap)


def _replicated(dim: TabledDim, output: Int32) -> Taps:
    return Taps(1, lambda _: (_clamped(dim.window, output - dim.window.padding), 1.0))


def _replicated_transposed(dim: TabledDim, position: Int32) -> Taps:
    window = dim.window
    own = position + window.padding
    first = select(position == 0, 0, larger(own, Int32(0)))
    stop = select(position == window.inputs - 1, window.outputs, smaller(own + 1, window.outputs))
    return _run(first, stop)


DESCRIPTIONS: dict[int, tuple[Describe, Describe]] = {
    **{
        kind: (partial(_resized, kind), partial(_resized_transposed, kind))
        for kind in (NEAREST, LINEAR, CUBIC)
    },
    STRIDED: (_strided, _strided_transposed),
    ADAPTIVE: (_adaptive, _adaptive_transposed),
    REFLECT: (_reflected, _reflected_transposed),
    REPLICATE: (_replicated, _replicated_transposed),
}
"""For each kind: the forward taps, and the transposed ones."""
