"""The calls that we cannot take, and those that we could but would not speed up.

NATIVE_OPS_FORCE=1 takes the latter anyway. A small call is taken like a large one, or a row would
get aten's bits in one batch and ours in another.
"""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from native_core.kit.plan import Context, Decline, Trivial, View
from native_ops_norm.spec import MAX_LENGTH, Recipe

_TOO_SHORT = Decline("on rows this short, aten does less for each row than we do")
_AT_THE_FLOOR = Decline("aten is at the memory floor on such rows")


def out_of_range(rows: int, length: int) -> Decline | None:
    if rows == 0 or length < 2:
        return Decline(Trivial("there is nothing to normalise"))
    if rows > MAX_LENGTH or length > MAX_LENGTH:
        return Decline("there are too many rows, or they are too long")
    return None


def no_gain_on_softmax_rows(recipe: Recipe, length: int) -> Decline | None:
    if recipe.backward and recipe.kind == "softmax":  # aten first multiplies, in a pass of its own
        return _TOO_SHORT if length == 2 and recipe.itemsize == 2 else None
    if length < 4:
        return _TOO_SHORT
    if length > (1024 if recipe.backward else 2048):
        return None

    # Here aten holds a row in a warp's registers. It falls behind on narrow types, and on rows that
    # leave most of a warp idle.
    if recipe.source == "float32":
        return _AT_THE_FLOOR if recipe.backward or length > 48 else None
    if recipe.result == "float32":
        return _AT_THE_FLOOR if length % 4 != 0 else None
    if recipe.backward:
        return _AT_THE_FLOOR if length < 12 or (48 < length < 256 and length % 8 != 0) else None
    # Just under 128 or 256 bytes, aten's warps are full, and ours crowd a few shared banks.
    return _AT_THE_FLOOR if length == 63 or 125 <= length <= 127 else None


def no_gain_on_cross_entropy(logits: View, smooths: bool) -> Decline | None:
    """Its gradient is made in Python, which costs the host more than stock's. Without smoothing it
    has stock's bits, and so the batch may decide. With it, stock takes a dozen more ops."""
    classes, pixels = logits.shape[1], prod(logits.shape[2:])
    if classes < 256 if pixels == 1 else pixels < 32:
        return Decline("on rows this short, our warps would be mostly idle")
    least_bytes = 1 << 28 if pixels == 1 else 1 << 27  # stock is slower on pixels
    is_small = not smooths and logits.numel * logits.itemsize < least_bytes
    return Decline("too small to gain") if is_small else None


def no_gain_on_group_gradient(per_group: int, area: int) -> Decline | None:
    """We add up a group's channels a few at a time. aten has a kernel for one element each."""
    is_slow = area == 1 and per_group > 2048
    return Decline("aten is quicker on so many channels of one element") if is_slow else None


def no_gain_on_group_parameters(elements: int) -> Decline | None:
    """For a group norm's weight and bias gradients alone. They sum over the batch, so this may
    depend on its size."""
    return Decline("aten is as quick on so small a batch") if elements < 1 << 17 else None


def no_gain_on_parameters(rows: int, length: int, width: int) -> Decline | None:
    """For a layer or RMS norm's weight and bias gradients alone. They sum over the batch, so this
    may depend on its size. aten needs one launch where we need two, and gives each block a few
    columns, which is slow only for many short rows."""
    gains = rows >= 8192 and length <= (256 if width == 1 else 2048)
    return None if gains else Decline("aten is as quick on so few rows, or such long ones")


def no_gain_on_eval_gradient(
    channels: int, area: int, has_runs: bool, has_sums: bool, is_copied: bool
) -> Decline | None:
    """For a batch norm's input gradient in eval, so this may not depend on the batch. `has_runs`
    says that the planes of the incoming gradient are runs of memory, as the result's always are."""
    if is_copied:
        return Decline("aten reads this input in place, and we would copy it")
    if not has_runs:
        return Decline("aten changes the layout and multiplies in one pass")
    is_short = area < 32 or (channels > 4096 and channels > 64 * area)
    if area == 1 or (is_short and not has_sums):
        return Decline("on planes this small, aten's product is at the memory floor")
    return None


class Batch(NamedTuple):
    """A batch norm that adds up the batch, or that has aten's bits."""

    op: str
    dtype: str
    channels: int
    per_channel: int
    """Its elements."""
    area: int
    """Elements in a run of one channel: 1 for channels-last."""
    has_sums: bool
    has_result: bool
    is_dense: bool
    is_copied: bool


def no_gain_on_batch(batch: Batch) -> Decline | None:
    """aten is slowest where there are few channels, each of which gets one block."""
    op, count, elements = batch.op, batch.per_channel, batch.channels * batch.per_channel
    if batch.is_copied and not (batch.has_sums and elements >= 1 << 17):
        return Decline("copying it to a layout that we can walk would cost more than we save")
    if not batch.has_sums:  # in eval aten makes three launches, and for `SyncBatchNorm` only one
        is_small = elements < 1 << 20
        gains = op == "native_batch_norm" if is_small else batch.area > 1 or count >= 256
    elif batch.area == 1:  # three launches, and a summary for each column whatever the rows
        fewest_rows = 384 if elements >= 1 << 20 else 512
        has_rows = count >= fewest_rows or not batch.is_dense  # aten has no quick kernel for a view
        has_fewer_launches = "cudnn" in op or not batch.has_result  # than we have
        gains = has_rows and elements >= (1 << 20 if has_fewer_launches else 1 << 15)
    elif "cudnn" in op and batch.dtype == "float16" and batch.area % 4 == 2 and count <= 1 << 15:
        return Decline("cuDNN reads such planes in pairs, and holds them on chip as we do")
    else:
        gains = count >= 1024 or batch.channels >= 256
    return None if gains else Decline("aten is as quick on so small a batch")


def keeps_softmax(at: Context, x: View, dim: int, half_to_float: bool) -> bool:
    """Under `torch.compile`, for a sampler's few long rows, on which Inductor is slow. On more
    rows, as in a loss, it saves more by fusing the casts around them. Attention's scores have more
    dims, so Inductor still finds that softmax and rewrites it."""
    is_last = dim % len(x.shape) == len(x.shape) - 1
    length = x.shape[-1]
    return len(x.shape) <= 2 and is_last and length >= 1 << 15 and x.numel <= length * at.device.sms


def keeps_group_norm(at: Context, x: View, *rest: Any) -> bool:
    """Under `torch.compile`, for the large groups of an image decoder, forward and backward. The
    sizes come last but one in both ops: samples, channels, area and groups."""
    _, channels, area, groups, _ = rest[-5:]
    return bool(channels // groups * area >= 1 << 17)
