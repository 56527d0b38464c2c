"""The calls that `native-ops bench` times for softmax, the norms and cross-entropy."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from native_core.kit.common import aten_calls
from native_core.plugin import Workload, load_workloads

Peer = Callable[..., Any]


def softmax() -> list[Workload]:
    return _load("softmax")


def norm() -> list[Workload]:
    return _load("norm")


def strided() -> list[Workload]:
    return _load("strided")


def batchnorm() -> list[Workload]:
    return _load("batchnorm")


def loss() -> list[Workload]:
    return _load("loss")


def _load(family: str) -> list[Workload]:
    text = files("native_ops_norm").joinpath("workloads.toml").read_text()
    return load_workloads(text, family, peers=_peers)


def _peers(call: Callable[[Tensor], Any], x: Tensor) -> dict[str, Peer]:
    """QuACK, where it is installed and covers the call."""
    calls = aten_calls(call, x)
    if len(calls) != 1 or not find_spec("quack") or x.shape[-1] % 8 or not x.is_contiguous():
        return {}
    ((op, arguments, _),) = calls
    peer = _quack(op.overloadpacket.__name__, arguments, x)
    return {"QuACK": peer} if peer else {}


def _quack(op: str, arguments: tuple[Any, ...], x: Tensor) -> Peer | None:
    """Its other inputs are keywords, so that the timing rotates them as it does ours."""
    softmaxes = import_module("quack.softmax")
    norms = import_module("quack.rmsnorm")
    n = x.shape[-1]
    match op, arguments:
        case "_softmax", (_, -1, False):
            return lambda x: softmaxes.softmax_fwd(x.view(-1, n))
        case "_softmax_backward_data", (_, y, -1, _):
            return partial(lambda x, y: softmaxes.softmax_bwd(x.view(-1, n), y.view(-1, n)), y=y)
        case "native_layer_norm", (_, [_], Tensor() as w, Tensor() as b, eps):
            wide = {"weight": w.float(), "bias": b.float()}  # it takes no others
            return partial(norms.layernorm_fwd, **wide, eps=eps, return_rstd=True, return_mean=True)
        case "_fused_rms_norm", (_, [_], w, float() as eps):
            return partial(norms.rmsnorm_fwd, weight=w, eps=eps, store_rstd=True)
        case "native_layer_norm_backward", (g, _, [_], mean, rstd, Tensor() as w, *_):
            saved = {"mean": mean.flatten(), "rstd": rstd.flatten()}
            return partial(norms.layernorm_bwd, weight=w.float(), dout=g, **saved)
        case "_fused_rms_norm_backward", (g, _, [_], rstd, w, _):
            return partial(norms.rmsnorm_bwd, weight=w, dout=g, rstd=rstd.flatten())
    return None
