"""Run a trait of the user's through the kernels."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor

from native_core.kit.dtypes import ITEMSIZE, widened
from native_core.plugin import Decline, KernelUnavailable
from native_core.tensors import address, type_name
from native_cutedsl.device import Device, describe
from native_ops_reductions.layout import coalesce, normalise_dims, output_shape
from native_ops_reductions.plan import Plan, assemble
from native_ops_reductions.recipes import Recipe, integer_for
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
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError("reduce has no gradient; pass x.detach()")
    x = x.resolve_neg()
    plan = plan_trait(trait, x, dim, keepdim, dtype, describe(x.get_device()))
    if isinstance(plan, Decline):
        raise ValueError(f"cannot reduce: {plan.reason}")
    if 0 in plan.shape:
        empties = tuple(x.new_empty(plan.shape, dtype=result) for result in plan.dtypes)
        return empties[0] if len(empties) == 1 else empties
    try:
        return plan.run(x, {})
    except KernelUnavailable as error:
        raise RuntimeError(f"cannot run {type(trait).__name__}: {error}") from error


def plan_trait(
    trait: Trait,
    x: Tensor,
    dim: int | Sequence[int] | None,
    keepdim: bool,
    dtype: torch.dtype | tuple[torch.dtype, torch.dtype],
    device: Device | Decline,
) -> Plan | Decline:
    if isinstance(device, Decline):
        return device
    dims = normalise_dims(dim, x.dim())
    if dims is None:
        return Decline(f"{dim} is out of range for {x.dim()} dims, or repeats one")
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
    return _plan(recipe, x.shape, x.stride(), address(x) % 16, dims, keepdim, device)


@lru_cache(maxsize=1024)
def _plan(
    recipe: Recipe,
    shape: Sequence[int],
    strides: Sequence[int],
    misalignment: int,
    dims: frozenset[int],
    keepdim: bool,
    device: Device,
) -> Plan | Decline:
    layout = coalesce(shape, strides, dims, indexed=True)
    tiling = choose_tiling(recipe, layout, misalignment, device)
    return assemble(recipe, layout, tiling, output_shape(shape, dims, keepdim), 0.0, device)
