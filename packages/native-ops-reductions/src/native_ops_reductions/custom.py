"""Run a trait of the user's through the kernels."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor

from native_core import is_batch_invariant
from native_core.kit.dtypes import ITEMSIZE, type_name, widened
from native_core.kit.plan import View
from native_core.plan.program import Program
from native_core.plugin import Decline, KernelUnavailable
from native_core.runtime import compiling
from native_core.runtime.execute import execute
from native_core.torch_private.tensors import lacks_memory
from native_cutedsl.backend import BACKEND
from native_cutedsl.device import Device, describe
from native_ops_reductions.plan.invariant import ordered_tiling
from native_ops_reductions.plan.layout import coalesce, normalise_dims, output_shape
from native_ops_reductions.plan.recipes import integer_for
from native_ops_reductions.plan.reduction import assemble, too_deep
from native_ops_reductions.plan.sharing import SharedKernel
from native_ops_reductions.spec import Recipe
from native_ops_reductions.tiling import choose_tiling
from native_ops_reductions.traits import Trait


@dataclass(frozen=True)
class UserTrait:
    """A snapshot of a trait. Two of one class and with equal attributes share their kernels."""

    kind: type
    attributes: tuple[object, ...]
    trait: Trait = field(compare=False, repr=False)


def reduce(
    trait: Trait,
    x: Tensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | tuple[torch.dtype, torch.dtype] = torch.float32,
) -> Tensor | tuple[Tensor, ...]:
    """Reduce the CUDA tensor `x` over `dim`, or over all dims, as `trait` says.

    `dtype` is the type of the result, or a pair if `trait.project` returns two. There is no
    gradient, and no fallback: a call that the kernels cannot take raises ValueError, and a trait
    that does not compile RuntimeError.
    """
    if not isinstance(trait, Trait):
        raise TypeError(f"expected an instance of native_ops_reductions.traits.Trait: {trait!r}")
    if not x.is_cuda or x.layout != torch.strided:
        raise ValueError("reduce needs a strided CUDA tensor")
    if lacks_memory(x):
        raise ValueError("cannot reduce: the tensor's storage is freed, or too small for it")
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError("reduce has no gradient; pass x.detach()")
    if obstacle := BACKEND.obstacle():
        raise RuntimeError(f"cannot reduce: {obstacle.why}. To fix it: {obstacle.fix}")
    x = x.resolve_neg()
    view, device = View.of(x), describe(x.get_device())
    planned = (
        device
        if isinstance(device, Decline)
        else plan_trait(trait, view, dim, keepdim, dtype, device)
    )
    if isinstance(planned, Decline):
        raise ValueError(f"cannot reduce: {planned.reason}")
    try:
        with compiling.no_fallback():  # whatever NATIVE_OPS_COMPILE says, since aten cannot step in
            result: Tensor | tuple[Tensor, ...] = execute(planned, BACKEND.kernels(), [x])
    except KernelUnavailable as error:
        raise RuntimeError(f"cannot run {type(trait).__name__}: {error}") from error
    return result


def plan_trait(
    trait: Trait,
    x: View,
    dim: int | Sequence[int] | None,
    keepdim: bool,
    dtype: torch.dtype | tuple[torch.dtype, torch.dtype],
    device: Device,
) -> Program | Decline:
    dims = normalise_dims(dim, len(x.shape))
    if dims is None:
        return Decline(f"{dim} is out of range for {len(x.shape)} dims, or repeats one")
    source, *results = map(type_name, (x.dtype, *(dtype if isinstance(dtype, tuple) else (dtype,))))
    if not {source, *results} <= ITEMSIZE.keys() or len(results) not in (1, 2):
        return Decline(f"the input and the one or two results must be among {', '.join(ITEMSIZE)}")

    # With their types, because 1 == 1.0 == True and each traces differently.
    attributes = tuple((name, type(value), value) for name, value in vars(trait).items())
    snapshot = UserTrait(type(trait), attributes, copy.copy(trait))
    index = integer_for(math.prod(x.shape[d] for d in dims))
    recipe = Recipe(
        snapshot, source, widened(source), tuple(results), idx=index, fields=len(trait.fdtypes)
    )
    return _program(recipe, x, dims, keepdim, device, is_batch_invariant())


@lru_cache(maxsize=1024)
def _program(
    recipe: Recipe, x: View, dims: frozenset[int], keepdim: bool, device: Device, invariant: bool
) -> Program | Decline:
    layout = coalesce(x.shape, x.strides, dims, indexed=True)
    if reason := too_deep(layout):
        return reason
    if invariant and x.numel:
        tiling = ordered_tiling(recipe, layout, x.align)
    else:
        tiling = choose_tiling(recipe, layout, x.align, device)
    outs = [(output_shape(x.shape, dims, keepdim), result) for result in recipe.results]
    plan = assemble(x, SharedKernel.unshared(recipe), layout, tiling, outs, 0.0, device)
    if isinstance(plan, Decline):
        return plan
    plan = plan if layout.outputs else plan._replace(launches=[])
    return Program(plan, tensors=1, returned=[None] * len(outs), ways={})
