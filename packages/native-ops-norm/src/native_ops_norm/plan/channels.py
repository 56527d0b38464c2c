"""The launches of the `planes`, `pixels` and `combine` kernels."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from native_core.kit.axes import Axis, merged
from native_core.kit.integers import ceil_div, gcd
from native_core.kit.plan import Copy, Launch, Reference, Scratch, View
from native_core.kit.steps import Source, Steps
from native_cutedsl.primitives.sizes import MAX_CLUSTER, VECTOR_BYTES, Level, reciprocal, table
from native_ops_norm import tiling
from native_ops_norm.plan.operands import are_multiples
from native_ops_norm.spec import (
    MAX_CHANNELS,
    SUMMARY_BYTES,
    BatchRecipe,
    BatchSettings,
    CombineGrid,
    CombineSpec,
    PerChannel,
    PixelGrid,
    PixelsSpec,
    PlaneGrid,
    PlanesSpec,
    Stage,
    Strides,
)


class Normalisation(NamedTuple):
    """What an op asks of these kernels."""

    inputs: Sequence[View]
    """The input, and in a backward op the gradient."""
    result: Reference | None
    strides: Sequence[int]
    """The result's, which are dense. They choose the kernel, even where there is no result."""
    small: PerChannel
    settings: BatchSettings
    eps: float = 0.0
    momentum: float = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inputs[0].shape

    @property
    def is_per_sample(self) -> bool:
        """Whether the statistics are each of one sample, whose bits may not depend on others."""
        return bool(self.settings.is_group_norm or (self.settings.trains and self.shape[0] == 1))


def loops_around_channels(shape: Sequence[int], *strides: Sequence[int]) -> tuple[Axis, ...]:
    """The fewest over all the other dims, in the order of the last tensor's memory."""
    axes = [Axis(size, tuple(steps)) for size, *steps in zip(shape, *strides, strict=True)]
    others = (axis for axis in (axes[0], *axes[2:]) if axis.size != 1)
    return merged(sorted(others, key=lambda axis: axis.out_stride))


def has_planes(shape: Sequence[int], strides: Sequence[int]) -> bool:
    axes = loops_around_channels(shape, strides)
    return bool(axes) and axes[0].stride == 1


def can_walk(shape: Sequence[int], strides: Sequence[int], *others: Sequence[int]) -> bool:
    """Whether the kernel for a dense tensor with these `strides` can read the others in place."""
    axes = loops_around_channels(shape, *others, strides)
    if has_planes(shape, strides):
        return len(axes) <= 2 and all(stride == 1 for stride in axes[0].strides)
    return len(axes) <= 1 and (shape[1] == 1 or all(own[1] == 1 for own in others))


def add_channel_launches(steps: Steps, problem: Normalisation) -> None:
    launches = _Launches(steps, problem)
    if problem.settings.is_group_norm or not has_planes(problem.shape, problem.strides):
        launches.add_pixels(1, launches.axes)
    elif launches.has_small_planes():
        launches.add_pixels(launches.axes[0].size, launches.axes[1:])
    else:
        launches.add_planes()


class _Launches:
    """What the launches of one call share."""

    def __init__(self, steps: Steps, problem: Normalisation) -> None:
        self.steps, self.problem, self.settings = steps, problem, problem.settings
        self.recipe = BatchRecipe(len(problem.inputs) == 2, problem.inputs[0].dtype)
        self.scratch: Scratch | None = None
        #: The numbers of a `Strides`, in elements, for each input and for the result.
        self.strides: Sequence[tuple[int, ...]] = ()
        self.sources = self._sources()
        self.all_strides = [*(source.strides for source in self.sources), problem.strides]
        self.axes = loops_around_channels(problem.shape, *self.all_strides)
        first = 2 if self.settings.is_group_norm else 0
        dims = (dim for dim in range(first, len(problem.shape)) if dim != 1)
        middle = sum(problem.shape[dim] // 2 * self.all_strides[0][dim] for dim in dims)
        self.settings = self.settings._replace(middle_bytes=middle * self.recipe.itemsize)

    def _sources(self) -> list[Source]:
        """An input that the kernel cannot walk is copied: a gradient to where the result goes."""
        problem, sources = self.problem, list[Source]()
        for k, view in enumerate(problem.inputs):
            if self._is_unread(k):
                sources.append(Source(None, problem.strides))  # type: ignore[arg-type]
            elif self._can_read(view, [source.strides for source in sources]):
                sources.append(Source(view, view.strides, view.align))
            elif k == 1 and problem.result:
                self.steps.launches.append(Copy(problem.result, view))
                sources.append(Source(problem.result, problem.strides))
            else:
                sources.append(self.steps.source(view, False, problem.strides))
        return sources

    def _is_unread(self, k: int) -> bool:
        """In eval, the input's gradient does not depend on the input."""
        needs_input = self.settings.trains or self.settings.summarises
        return k == 0 and self.recipe.backward and not needs_input

    def _can_read(self, view: View, earlier: Sequence[Sequence[int]]) -> bool:
        problem, width = self.problem, self.recipe.full_width
        if not problem.is_per_sample:
            return can_walk(view.shape, problem.strides, *earlier, view.strides)
        # The sizes alone must choose the kernel, since another would add in another order.
        dims = zip(view.shape, view.strides, problem.strides, strict=True)
        is_alike = all(size == 1 or own == dense for size, own, dense in dims)
        run = prod(view.shape[1:]) if self.settings.is_group_norm else self.settings.count
        needed = gcd(run, width) * view.itemsize
        return is_alike and (view.align >= needed or needed < VECTOR_BYTES // 2)

    def _width(self, *sizes: int) -> int:
        """The elements of a whole or a half vector, if all accesses allow it, and otherwise 1."""
        aligns, full = [source.align for source in self.sources], self.recipe.full_width
        return next(
            w for w in (full, full // 2, 1) if are_multiples(w, self.recipe.itemsize, aligns, sizes)
        )

    def _channel_strides(self) -> list[int]:
        return [strides[1] if self.problem.shape[1] > 1 else 0 for strides in self.all_strides]

    def has_small_planes(self) -> bool:
        """Whether they are better read as the columns of a matrix, whose rows are the samples."""
        if len(self.axes) < 2 or not self.settings.summarises:
            return False
        (area, _), (samples, apart) = self.axes
        run, elements = area * self.settings.channels, prod(self.problem.shape)
        if not tiling.reads_planes_as_columns(self.recipe, area, samples, elements):
            return False
        are_adjacent = all(stride == area for stride in self._channel_strides())
        return are_adjacent and run <= MAX_CHANNELS and self._row_width(run, samples, apart) > 1

    def _row_width(self, run: int, rows: int, apart: Sequence[int]) -> int:
        """For `rows` of `run` elements. Where they adjoin, a vector may lie across two."""
        sizes = [rows * run] if all(stride == run for stride in apart) else [run, *apart]
        return self.recipe.full_width if self._width(*sizes) == self.recipe.full_width else 1

    def add_planes(self) -> None:
        recipe, device, channel_strides = self.recipe, self.steps.device, self._channel_strides()
        plane, samples = (*self.axes, Axis(1, (0,) * len(self.all_strides)))[:2]
        self.strides = list(zip(samples.strides, channel_strides, strict=True))
        whole = self._width(plane.size, *samples.strides, *channel_strides)
        aligned = whole * recipe.itemsize >= VECTOR_BYTES // 2
        width = whole if aligned else recipe.full_width
        slots = ceil_div(plane.size + (0 if aligned else width - 1), width)
        positions, slot_bytes = samples.size * slots, width * recipe.itemsize
        staged = slot_bytes * recipe.inputs

        def add(stage: Stage, chunk: int, lanes: int) -> None:
            threads, splits = tiling.team_threads(lanes), ceil_div(positions, chunk)
            across = ceil_div(self.settings.channels, threads // lanes)
            sizes = positions, plane.size * recipe.itemsize, chunk, splits
            grid = PlaneGrid(*sizes, lanes.bit_length() - 1, threads, across)
            spec = PlanesSpec(recipe, stage, slot_bytes, aligned, device.can_overlap)
            self._launch(spec, grid, slots, splits)

        name = "planes"
        has_few = MAX_CLUSTER * self.settings.channels <= device.sms
        spreads = not self.problem.is_per_sample and has_few
        if not self.settings.summarises:
            add(*tiling.split_planes_tiling("write", positions, staged))
        elif held := tiling.held_planes_tiling(positions, staged, device, spreads):
            add(*held)
            name += "+cluster" * (held.stage == "cluster")
        else:
            for stage in self._stages():
                add(*tiling.split_planes_tiling(stage, positions, staged))
            name += "+split"
        self.steps.names.append(name)

    def add_pixels(self, area: int, axes: Sequence[Axis]) -> None:
        """A pixel has `area` neighbouring elements of each channel, and `axes` lead to the next."""
        recipe, device, settings = self.recipe, self.steps.device, self.settings
        run, samples = settings.channels * area, self._samples()
        pixels = prod(self.problem.shape) // (run * samples)
        apart = axes[0].strides if axes else (run,) * len(self.all_strides)
        width, is_dense = self._row_width(run, pixels, apart), all(s == run for s in apart)
        together = tiling.pixels_per_row(recipe, run, width) if is_dense else 1
        columns, rows = together * run, ceil_div(pixels, together)
        last, is_group = pixels * run - (rows - 1) * columns, bool(settings.is_group_norm)
        self.strides = [(pixels * run, area, together * stride) for stride in apart]

        for stage in self._stages():
            spec = PixelsSpec(recipe, stage, width, device.can_overlap)
            lanes, across, down, tiles = tiling.pixels_tiling(spec, rows, columns, is_group, device)
            blocks = lanes.bit_length() - 1, across, down, tiles, samples
            grid = PixelGrid(columns, rows, last, *blocks, area, *reciprocal(area))
            self._launch(spec, grid, run, together * area * down)
        self.steps.names.append("pixels")

    def _samples(self) -> int:
        return self.problem.shape[0] if self.settings.is_group_norm else 1

    def _stages(self) -> list[Stage]:
        wanted: dict[Stage, Any] = {
            "summarise": self.settings.summarises,
            "write": self.problem.result,
        }
        return [stage for stage, is_wanted in wanted.items() if is_wanted]

    def _launch(self, spec: PlanesSpec | PixelsSpec, grid: Any, inner: int, parts: int) -> None:
        """A launch that summarises leaves `parts` for each channel, and others then join them."""
        small, result = self.problem.small, self.problem.result
        if self.settings.is_group_norm:  # whose parameters' gradients have a launch of their own
            small = small._replace(weight_grad=None, bias_grad=None)
        if spec.stage != "summarise":
            self._append(spec, grid, inner, self.settings, small, result)
            return

        samples, channels, groups = self._samples(), self.settings.channels, self.settings.groups
        slots = samples * channels * parts
        self.scratch = self.steps.scratch([(slots + samples * groups) * SUMMARY_BYTES], "uint8")
        self.settings = self.settings._replace(parts=parts, summaries=slots)
        # Only the last launch gets statistics to update, so aten can take over after any failure.
        early = small if self.recipe.backward else PerChannel()
        self._append(spec, grid, inner, self.settings, early)
        if self.settings.is_group_norm:
            self._add_over_samples()
        if result or not self.settings.is_group_norm:
            runs = channels // groups
            sums = CombineGrid(
                samples * groups, runs, runs * parts, parts, self.settings.is_group_norm
            )
            self._combine(sums, self.settings, early if result else small, result)

    def _add_over_samples(self) -> None:
        """A group norm's gradients for the weight and the bias."""
        small, channels, parts = self.problem.small, self.settings.channels, self.settings.parts
        if small.weight_grad or small.bias_grad:
            sums = CombineGrid(channels, self._samples(), parts, channels * parts)
            grads = PerChannel(weight_grad=small.weight_grad, bias_grad=small.bias_grad)
            self._combine(sums, self.settings._replace(groups=channels), grads)

    def _combine(
        self,
        grid: CombineGrid,
        settings: BatchSettings,
        small: PerChannel,
        result: Reference | None = None,
    ) -> None:
        lanes = tiling.combine_lanes(grid.runs * settings.parts)
        grid = grid._replace(lane_bits=lanes.bit_length() - 1, threads=tiling.team_threads(lanes))
        spec = CombineSpec(self.recipe, self.steps.device.can_overlap)
        self._append(spec, grid, settings.parts, settings, small, result)

    def _append(
        self,
        spec: PlanesSpec | PixelsSpec | CombineSpec,
        grid: Any,
        inner: int,
        settings: BatchSettings,
        small: PerChannel,
        result: Reference | None = None,
    ) -> None:
        """A forward op gives its input in the gradient's place too."""
        tensors = self.strides[0], *self.strides[-2:]
        strides = [Strides(*(s * self.recipe.itemsize for s in own)) for own in tensors]
        per_group = Level.of(settings.channels // settings.groups)
        sizes = table(settings, per_group, *strides, grid, Level.of(inner))
        inputs = self.sources[0].reference, self.sources[-1].reference
        numbers = self.problem.eps, self.problem.momentum, sizes
        self.steps.launches.append(Launch(spec, [*inputs, result, self.scratch, *small, *numbers]))
