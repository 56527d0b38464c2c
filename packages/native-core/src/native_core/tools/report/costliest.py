"""The costliest ops, each with its main arguments and its time over its floor."""

import warnings
from typing import Any

import torch

from native_core.base.dtypes import type_name
from native_core.base.interrupts import suppress_faults
from native_core.kit.axes import is_run
from native_core.tools.bench.floor import LAUNCH_US, bandwidth_tb_s
from native_core.tools.report import traffic
from native_core.tools.report.times import Times, Usage
from native_core.torch_private.profiler import OpCall, Operand

MOST_OPS, SHAPES_SHOWN = 20, 2
# For each op. A growing sequence has a new shape at every step, and a meta kernel can take 1 ms.
MOST_FLOORS = 200


def describe_ops(times: Times) -> dict[str, dict[str, Any]]:
    return {op: _describe(op, ns, times.usages[op]) for op, ns in times.ops.most_common(MOST_OPS)}


def _describe(op: str, gpu: int, usages: dict[OpCall, Usage]) -> dict[str, Any]:
    ranked = sorted(usages, key=lambda call: -usages[call].gpu)
    commonest = sorted(ranked, key=lambda call: -usages[call].count)[:1]
    floors = {call: _floor(op, call, usages[call]) for call in ranked[:MOST_FLOORS] + commonest}

    def row(calls: list[OpCall]) -> dict[str, Any]:
        sample = [(usages[call], floors[call]) for call in calls if call in floors]
        known = [(usage, floor) for usage, floor in sample if isinstance(floor, float)]
        ratio = why = None
        if 2 * sum(usage.gpu for usage, _ in known) > sum(usage.gpu for usage, _ in sample):
            ratio = sum(usage.whole for usage, _ in known) / sum(floor for _, floor in known)
        else:
            why = next((floor for _, floor in sample if isinstance(floor, str)), "unknown")
        count = sum(usages[call].count for call in calls)
        return {"count": count, "over_floor": ratio, "no_floor": why}

    shapes = [
        {"arguments": _text(call.arguments), "gpu_ms": usages[call].gpu / 1e6} | row([call])
        for call in dict.fromkeys(commonest + ranked[:SHAPES_SHOWN])
    ]
    return {"gpu_ms": gpu / 1e6} | row(ranked) | {"shapes": shapes}


def _floor(op: str, call: OpCall, usage: Usage) -> float | str:
    """Of all these calls, in nanoseconds, or why there is none."""
    with suppress_faults(Exception), warnings.catch_warnings(action="ignore"):
        if 2 * usage.transfer > usage.whole:
            return "transfer"
        if traffic.is_arithmetic(op) and not traffic.is_thin_convolution(call):
            return "arithmetic"
        if (moved := traffic.bytes_moved(call)) is not None:
            gpu = torch.cuda.get_device_properties()
            tb_s = bandwidth_tb_s(gpu.memory_clock_rate, gpu.memory_bus_width)
            return usage.count * (LAUNCH_US + moved / (tb_s * 1e6)) * 1e3
    return "unknown"


def _text(value: Any, is_list: bool = False) -> str:
    """Tensors and integers, with strides unless they are those of a contiguous tensor."""
    if isinstance(value, Operand):
        text = f"{type_name(value.dtype)}{list(value.shape)}"
        return text if is_run(value.shape, value.strides) else f"{text} strides {value.strides}"
    if not isinstance(value, tuple):
        return str(value) if type(value) is int else ""
    if is_list and len(value) > 2 and isinstance(value[0], Operand):
        return f"[{_text(value[0])} and {len(value) - 1} more]"
    text = ", ".join(filter(None, (_text(item, is_list=True) for item in value)))
    return f"[{text}]" if is_list and text else text
