"""One workload's result."""

import time
import traceback
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from native_core.observe import explain
from native_core.plugin import Workload, settings, warn_once
from native_core.runtime import compiling
from native_core.tools.bench import timing
from native_core.tools.bench.baseline import stock_torch
from native_core.tools.bench.floor import floor_us


@dataclass
class Result:
    """Times are in microseconds, and None where they were not measured."""

    family: str
    name: str
    shape: tuple[int, ...]
    dtype: str
    call: str
    #: Our kernels that ran. If there are none, `reason` says why.
    kernels: list[str] = field(default_factory=list)
    reason: str | None = None
    error: str | None = None
    floor_us: float | None = None
    ours_us: float | None = None
    ours_eager_us: float | None = None
    aten_us: float | None = None
    aten_eager_us: float | None = None
    compile_us: float | None = None
    #: The device times of other libraries, which are not checked.
    peers_us: dict[str, float] = field(default_factory=dict)
    #: Wall-clock time of the whole measurement, with compilation and the check.
    seconds: float = 0.0


def measure(
    family: str, workload: Workload, tb_s: float, with_compile: bool = False, device: str = "cuda"
) -> Result:
    """Check a workload, then time it. A failure is reported in the result, not raised."""
    result = Result(family, workload.name, tuple(workload.shape), workload.dtype, workload.call)
    start = time.perf_counter()
    try:
        call, x = workload.prepare(device)
        with compiling.wait_for_optional():
            output = _checked_output(result, workload, call, x)
        read = {k: v for k, v in (call.keywords | {"x": x}).items() if k not in workload.unread}
        result.floor_us = floor_us(read, output, tb_s)
        del output
        device_time_us = timing.eager_time_us if workload.syncs else timing.device_time_us
        result.ours_us = device_time_us(call, x)
        result.ours_eager_us = timing.eager_time_us(call, x)
        with stock_torch():
            result.aten_us = device_time_us(call, x)
            result.aten_eager_us = timing.eager_time_us(call, x)
            for name, peer in (workload.peers(call, x) if workload.peers else {}).items():
                try:
                    result.peers_us[name] = device_time_us(peer, x)
                except Exception as error:
                    warn_once(f"could not time {name} on {workload.name}: {error!r}", key=name)
            if with_compile:
                torch.compiler.reset()  # past its recompile limit, Dynamo would time aten again
                compiled = partial(torch.compile(call.func, dynamic=False), **call.keywords)
                result.compile_us = device_time_us(compiled, x)
    except Exception:
        result.error = traceback.format_exc()
    result.seconds = time.perf_counter() - start
    return result


def _checked_output(result: Result, workload: Workload, call: timing.Call, x: torch.Tensor) -> Any:
    outputs = []
    records = explain(lambda: outputs.append(call(x)))
    result.kernels = list(dict.fromkeys(r.kernel for r in records if r.kernel))
    if not result.kernels:
        result.reason = records[0].reason if records else "no override of this op"
    if workload.check is None:  # each override knows how its results may differ from aten's
        before, settings.check = settings.check, True
        try:
            call(x)
        finally:
            settings.check = before
    else:
        with stock_torch():
            workload.check(call, x, outputs[0])
    return outputs[0]
