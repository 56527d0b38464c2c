"""The calls that `native-ops bench` times for top-k."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from native_core.kit.common import aten_calls
from native_core.plugin import Workload, load_workloads
from native_ops_topk.check import assert_exact


def workloads() -> list[Workload]:
    text = files("native_ops_topk").joinpath("workloads.toml").read_text()
    return load_workloads(text, "topk", _check, _peers)


def topk_arguments(call: Callable[[Tensor], Any], x: Tensor) -> tuple[Any, ...]:
    """The `k, dim, largest, sorted` that `call` passes, or () if it is more than a top-k of `x`."""
    calls = aten_calls(call, x)
    if [op for op, *_ in calls] != [torch.ops.aten.topk.default]:
        return ()
    given = calls[0].args[1:]
    return (*given, *(-1, True, True)[len(given) - 1 :])


def _check(call: Callable[[Tensor], Any], x: Tensor, result: Any) -> None:
    assert_exact(result, x, *topk_arguments(call, x))


def _peers(call: Callable[[Tensor], Any], x: Tensor) -> dict[str, Callable[[Tensor], Any]]:
    """QuACK and FlashInfer, where they are installed and cover the call."""
    if not (arguments := topk_arguments(call, x)) or not x.is_floating_point():
        return {}
    k, dim, largest, sorted = arguments
    n = x.shape[-1]
    if not largest or dim not in (-1, x.dim() - 1):
        return {}
    peers = {}
    powers_of_two = n.bit_count() == k.bit_count() == 1
    if find_spec("quack") and powers_of_two and n <= 4096 and 16 // x.itemsize <= k <= 128:
        # Inexact in float32, where the index overwrites the low bits of the value.
        peers["QuACK"] = lambda x: import_module("quack.topk").topk_fwd(x.view(-1, n), k)
    if find_spec("flashinfer") and n <= 2**21:  # it has been seen to hang on longer rows
        peers["FlashInfer"] = lambda x: import_module("flashinfer").top_k(x.view(-1, n), k, sorted)
    return peers
