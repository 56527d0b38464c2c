"""The bytes that a profiled call must move, from its schema, its tags and its meta kernel.

Where those leave it open whether something is read, it is left out: a floor may be low, not high.
"""

from functools import cache, lru_cache
from typing import Any

import torch

from native_core.tools.bench.floor import bytes_in
from native_core.torch_private.aliases import tree_leaves
from native_core.torch_private.dispatcher import find_op
from native_core.torch_private.profiler import OpCall, Operand
from native_core.torch_private.schema import schema_of, tensors_among

_CONVOLUTIONS = "aten::cudnn_convolution", "aten::_conv_depthwise2d", "aten::convolution_backward"
_FEW_CHANNELS = 4


def is_thin_convolution(call: OpCall) -> bool:
    """Whether each filter reads so few channels, as a depthwise one does, that memory limits it."""
    if call.overload not in _CONVOLUTIONS:
        return False
    given = _arguments(call)
    return bool(given["weight"].shape[1] <= _FEW_CHANNELS and not given.get("transposed"))


@cache
def is_arithmetic(op: str) -> bool:
    """Whether torch has a FLOP formula for it, or for an op whose name is part of its name. It has
    none for some of the ops that attention and convolution run as."""
    from torch.utils.flop_counter import flop_registry  # slow to import

    names = [getattr(counted, "__name__", "").strip("_") for counted in flop_registry]
    names += "attention", "conv", "conv2d", "conv3d"
    return any(f"_{name}_" in f"_{op}_" for name in names if name)


def bytes_moved(call: OpCall) -> int | None:
    """None if that cannot be known. Raises whatever the op's meta kernel does."""
    library, _, overload = call.overload.partition("::")
    if library != "aten":  # another library's op may do anything, even on meta tensors
        return None
    schema, op = schema_of(call.overload), overload.partition(".")[0]
    given = _arguments(call)
    if call.overload in _CONVOLUTIONS:
        return _convolution_bytes(given)
    # Only the data says how long segments are. Nested tensors and lists of indices go unrecorded.
    if "offsets" in given or any(given.get(name, ()) is None for name in ("self", "indices")):
        return None
    outs = [given[p.name] for p in schema.parameters if p.is_out]
    # An optimizer may write its gradients, but does so only to unscale them.
    updated = [
        p.name for p in schema.parameters if p.is_written and not p.is_out and p.name != "grads"
    ]
    read = {p.name: given[p.name] for p in schema.parameters if p.is_tensor and not p.is_out}
    written = [given[name] for name in updated]
    if outs or not updated or None in schema.returns:
        device = {"device": "meta"} if "device" in given else {}
        written += [find_op(library, overload)(**given | device), outs]
    if len(updated) == 1 and not _reads_what_it_writes(op):
        del read[updated[0]]
    if "_backward" in op and "self" in read:  # unless it is elementwise, that only gives a shape
        has_window = any(isinstance(value, list) for value in given.values())
        if has_window or read["self"].shape != next(iter(read.values())).shape:
            del read["self"]
    touched = [*{*tensors_among(read.values())}, *{*tensors_among(tree_leaves(written))}]
    # The other losses read all of their input, whatever the target.
    names = "index", "indices", *["target"] * op.startswith("nll_loss")
    indices = tensors_among(map(given.get, names))
    if "_backward" in op or all(index.is_floating_point() for index in indices):
        return bytes_in(touched)
    # A gather reads, and a scatter writes, no more of its table than its other tensors hold.
    table = given[schema.parameters[0].name]
    others = [tensor for tensor in touched if tensor is not table]
    return bytes_in(others) + min(bytes_in(table), table.itemsize * max(t.numel() for t in others))


def _arguments(call: OpCall) -> dict[str, Any]:
    """By name, with meta tensors."""
    on_meta, given = lru_cache(None, typed=True)(_on_meta), dict[str, Any]()
    for parameter, value in zip(schema_of(call.overload).parameters, call.arguments, strict=True):
        if isinstance(value, tuple) and not isinstance(value, Operand):
            given[parameter.name] = list(map(on_meta, value))
        else:
            given[parameter.name] = parameter.default if value is None else on_meta(value)
    return given


def _convolution_bytes(given: dict[str, Any]) -> int:
    """The forward ops have no meta kernels. Each gradient reads the other operand, and no more."""
    weight = given["weight"]
    if "output_mask" in given:
        both = bytes_in([given["input"], weight])
        return bytes_in(given["grad_output"]) + both * sum(given["output_mask"][:2])
    x, window = given["self"], {name: given[name] for name in ("stride", "padding", "dilation")}
    groups = x.shape[1] // weight.shape[1]
    return bytes_in([x, weight, torch.conv2d(x, weight, groups=groups, **window)])


def _on_meta(value: Any) -> Any:
    if not isinstance(value, Operand):
        return value
    # A Python float is recorded as a float64 tensor, but does not widen the result.
    dtype = torch.float32 if not value.shape and value.dtype == torch.float64 else value.dtype
    return torch.empty_strided(value.shape, value.strides, dtype=dtype, device="meta")


def _reads_what_it_writes(op: str) -> bool:
    """As in-place arithmetic and activations do. A copy or a fill does not."""
    name, aten = op.removeprefix("_foreach_").removesuffix("_"), torch.ops.aten
    twin = getattr(aten, name, None)
    tags = [tag for overload in twin or () for tag in getattr(twin, overload).tags]
    return torch.Tag.pointwise in tags or hasattr(aten, f"{name}_backward")
