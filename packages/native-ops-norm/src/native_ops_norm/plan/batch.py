"""Batch norm's ops: aten's own, cuDNN's, and those of `SyncBatchNorm`.

Instance norm arrives as a batch norm of one sample, whose channels are those of all its samples.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from native_core.kit.axes import is_dense, is_run, strides_like
from native_core.kit.formats import is_channels_last, suggested_strides, suggests_channels_last
from native_core.kit.plan import Context, Decline, Output, Plan, View, contiguous_strides
from native_core.kit.steps import Steps
from native_ops_norm.plan.channels import (
    Normalisation,
    add_channel_launches,
    can_walk,
    has_planes,
    loops_around_channels,
)
from native_ops_norm.plan.operands import unsupported_mask
from native_ops_norm.spec import MAX_CHANNELS, MAX_PLANE, BatchSettings, PerChannel
from native_ops_norm.worth import Batch, no_gain_on_batch, no_gain_on_eval_gradient

MaybeView = View | None
Mask = Sequence[bool]

_STATISTICS = Decline("the statistics are not as the forward op gives them")
_NOT_FOR_CUDNN = Decline("cuDNN does not take these arguments")


def forward(
    at: Context,
    x: View,
    weight: MaybeView,
    bias: MaybeView,
    running_mean: MaybeView,
    running_var: MaybeView,
    training: bool,
    momentum: float,
    eps: float,
) -> Plan | Decline:
    small, is_cudnn = PerChannel(weight, bias, running_mean, running_var), "cudnn" in at.op
    if reason := _unsupported([x], small):
        return reason
    if bool(running_mean) != bool(running_var) or not (training or running_mean):
        return Decline("a running statistic is missing")
    if is_cudnn and not (bias and _suits_cudnn(x, weight, eps)):
        return _NOT_FOR_CUDNN

    steps = Steps(at.device)
    strides = suggested_strides(x) if is_cudnn else strides_like(x.shape, x.strides)
    result = steps.output(x.shape, x.dtype, strides=strides)
    saves = training or not is_cudnn
    mean, rstd = (steps.output([x.shape[1] if saves else 0], "float32") for _ in range(2))
    if is_cudnn:  # its `reserve` holds only what a fused activation would save
        steps.output([0], "uint8")
    settings = _settings(x, small, training, training)
    small = small._replace(mean=mean, rstd=rstd) if saves else small
    problem = Normalisation([x], result, strides, small, settings, eps, momentum)
    return _plan(at, steps, problem, read_only=not training)


def backward(
    at: Context,
    grad: View,
    x: View,
    weight: MaybeView,
    running_mean: MaybeView,
    running_var: MaybeView,
    mean: MaybeView,
    rstd: MaybeView,
    training: bool,
    eps: float,
    mask: Mask,
) -> Plan | Decline:
    small = PerChannel(weight, None, running_mean, running_var)
    if reason := _unsupported([x, grad], small):
        return reason
    if reason := unsupported_mask(mask, weight):
        return reason
    settings = _settings(x, small, training, training or any(mask[1:]))
    # What aten returns, and which statistics it uses in eval, depend on which of its kernels run.
    is_fused = settings.summarises and mask[0] and not _takes_channels_last_kernel(x)
    is_saved = _are_statistics(x, mean, rstd)
    if not (is_saved or (mean and rstd and mean.shape == rstd.shape == (0,))):
        return _STATISTICS
    if training or (is_saved and not is_fused):
        small = PerChannel(weight, mean=mean, rstd=rstd)
    if not (is_saved if small.mean else running_mean and running_var):
        return _STATISTICS

    steps, strides = Steps(at.device), strides_like(x.shape, x.strides)
    if mask[0]:
        is_contiguous = is_fused or not training
        strides = contiguous_strides(x.shape) if is_contiguous else _trained_strides(x, grad)
    result = steps.output_if(mask[0], x.shape, x.dtype, strides=strides)
    gives_both = bool(settings.summarises) and not is_fused and _are_channels_last(x, grad)
    small = _with_parameter_gradients(steps, x, small, mask[1:], gives_both)
    return _plan(at, steps, Normalisation([x, grad], result, strides, small, settings, eps))


def cudnn_backward(
    at: Context,
    x: View,
    grad: View,
    weight: View,
    running_mean: MaybeView,
    running_var: MaybeView,
    mean: MaybeView,
    rstd: MaybeView,
    eps: float,
    reserve: View,
) -> Plan | Decline:
    small = PerChannel(weight, mean=mean, rstd=rstd)
    if reason := _unsupported([x, grad], small):
        return reason
    if not (_suits_cudnn(x, weight, eps) and _are_statistics(x, mean, rstd)):
        return _NOT_FOR_CUDNN
    steps, strides = Steps(at.device), suggested_strides(x)
    result = steps.output(x.shape, x.dtype, strides=strides)
    small = _with_parameter_gradients(steps, x, small, (True, True))
    return _plan(at, steps, Normalisation([x, grad], result, strides, small, _settings(x, small)))


def statistics(at: Context, x: View, eps: float) -> Plan | Decline:
    if reason := _unsupported([x], PerChannel()):
        return reason
    if not eps > 1e-30:
        return Decline("with no eps, aten gives a constant channel an rstd of 0")
    steps, strides = Steps(at.device), strides_like(x.shape, x.strides)
    mean, rstd = (steps.output(x.shape[1:2], "float32") for _ in range(2))
    small = PerChannel(mean=mean, rstd=rstd)
    return _plan(at, steps, Normalisation([x], None, strides, small, _settings(x, small), eps))


def elementwise(
    at: Context, x: View, weight: MaybeView, bias: MaybeView, mean: View, rstd: View, eps: float
) -> Plan | Decline:
    small = PerChannel(weight, bias, mean=mean, rstd=rstd)
    if reason := _unsupported([x], small):
        return reason
    if not _are_statistics(x, mean, rstd):
        return _STATISTICS
    steps, strides = Steps(at.device), strides_like(x.shape, x.strides)
    result = steps.output(x.shape, x.dtype, strides=strides)
    settings = _settings(x, small, trains=False, summarises=False)
    return _plan(at, steps, Normalisation([x], result, strides, small, settings))


def backward_sums(
    at: Context, grad: View, x: View, mean: View, rstd: View, weight: MaybeView, *mask: bool
) -> Plan | Decline:
    small = PerChannel(weight, mean=mean, rstd=rstd)
    if reason := _unsupported([x, grad], small):
        return reason
    if not _are_statistics(x, mean, rstd):
        return _STATISTICS
    if reason := unsupported_mask(mask, weight):
        return reason
    steps, gives_all = Steps(at.device), _are_channels_last(x, grad)
    sums = [steps.output_if(mask[0] or gives_all, x.shape[1:2], "float32") for _ in range(2)]
    small = _with_parameter_gradients(steps, x, small, mask[1:], gives_all)
    small = small._replace(grad_sum=sums[0], product_sum=sums[1])
    strides = strides_like(x.shape, x.strides)
    return _plan(at, steps, Normalisation([x, grad], None, strides, small, _settings(x, small)))


def backward_elementwise(
    at: Context,
    grad: View,
    x: View,
    mean: View,
    rstd: View,
    weight: MaybeView,
    grad_sum: View,
    product_sum: View,
    counts: View,
) -> Plan | Decline:
    small = PerChannel(weight, mean=mean, rstd=rstd, product_sum=product_sum, grad_sum=grad_sum)
    if reason := _unsupported([x, grad], small):
        return reason
    if not _are_statistics(x, mean, rstd, grad_sum, product_sum):
        return _STATISTICS
    if not is_dense(grad.shape, grad.strides):
        return Decline("the gradient has gaps, which `SyncBatchNorm` never passes")
    if counts.dtype != "int32" or counts.numel == 0 or not is_run(counts.shape, counts.strides):
        return Decline("the counts are not a list of int32")
    if weight and weight.dtype != "float32" and not _are_channels_last(x, grad):
        return Decline("aten takes only a float32 weight in this layout")
    steps, strides = Steps(at.device), contiguous_strides(x.shape)
    if _are_channels_last(x, grad):
        strides = x.strides
    result = steps.output(x.shape, x.dtype, strides=strides)
    settings = _settings(x, small, summarises=False)._replace(ranks=counts.numel)
    small = small._replace(counts=counts)
    return _plan(at, steps, Normalisation([x, grad], result, strides, small, settings))


def _plan(
    at: Context, steps: Steps, problem: Normalisation, read_only: bool = False
) -> Plan | Decline:
    if problem.settings.trains and problem.settings.count < 2:
        return Decline("a channel has one value")
    if not at.force and (reason := _no_gain(at.op, problem)):
        return reason
    add_channel_launches(steps, problem)
    return steps.plan()._replace(read_only=read_only)


def _no_gain(op: str, problem: Normalisation) -> Decline | None:
    """A sample's result may not change hands with its batch, unless aten's bits are ours."""
    settings, shape, inputs = problem.settings, problem.shape, problem.inputs
    is_planar, has_sums = has_planes(shape, problem.strides), bool(settings.summarises)
    is_instance_norm = problem.is_per_sample and is_planar and not op.startswith("batch_norm")
    if is_instance_norm or (op == "cudnn_batch_norm" and not settings.trains):
        return None
    if op == "native_batch_norm_backward" and problem.result and not settings.trains:
        x_runs, has_runs = (is_run(shape[2:], view.strides[2:]) for view in inputs)
        is_copied = has_sums and not (x_runs or is_channels_last(inputs[0]))
        return no_gain_on_eval_gradient(shape[1], prod(shape[2:]), has_runs, has_sums, is_copied)
    is_copied = not can_walk(shape, problem.strides, *(view.strides for view in inputs))
    x, area = inputs[0], loops_around_channels(shape, problem.strides)[0].size if is_planar else 1
    sizes = settings.channels, settings.count, area
    flags = has_sums, bool(problem.result), is_dense(shape, x.strides)
    batch = Batch(op, x.dtype, *sizes, *flags, is_copied)
    return no_gain_on_batch(batch)


def _settings(
    x: View, small: PerChannel, trains: bool = True, summarises: bool = True
) -> BatchSettings:
    channels = x.shape[1]
    is_narrow = any(view and view.dtype != "float32" for view in small[:4])
    flags = int(trains), int(summarises), 0, int(is_narrow)
    return BatchSettings(channels, channels, x.numel // channels, *flags)


def _with_parameter_gradients(
    steps: Steps, x: View, small: PerChannel, mask: Mask, gives_both: bool = False
) -> PerChannel:
    """aten's channels-last kernel `gives_both` whatever the mask: with no weight, empty ones."""
    shape, dtype = (x.shape[1:2], small.weight.dtype) if small.weight else ((0,), "float32")
    grads: list[Output | None] = [steps.output_if(w or gives_both, shape, dtype) for w in mask]
    return small._replace(weight_grad=grads[0], bias_grad=grads[1]) if small.weight else small


def _unsupported(inputs: Sequence[View], small: PerChannel) -> Decline | None:
    x, parameters = inputs[0], [view for view in small[:4] if view]
    if len(x.shape) < 2 or x.numel == 0:
        return Decline("the input is empty, or has no channels")
    if (inputs[-1].shape, inputs[-1].dtype) != (x.shape, x.dtype):
        return Decline("the gradient and the input differ in shape or dtype")
    if len(inputs) == 2 and suggests_channels_last(x) and not is_channels_last(x):
        return Decline("the input is channels-last with gaps, and aten's gradient would not be")
    if not any(_are_per_channel(x, parameters, dtype) for dtype in ("float32", x.dtype)):
        return Decline("the parameters are strided, or differ in shape or dtype")
    if x.numel // x.shape[1] > MAX_PLANE or x.shape[1] > MAX_CHANNELS:
        return Decline("there are too many channels, or they are too large")
    return None


def _are_per_channel(x: View, views: Sequence[MaybeView], dtype: str) -> bool:
    return all(
        view and (view.shape, view.dtype) == (x.shape[1:2], dtype) and is_run(*view[:2])
        for view in views
    )


def _are_statistics(x: View, *views: MaybeView) -> bool:
    return _are_per_channel(x, views, "float32")


def _suits_cudnn(x: View, weight: MaybeView, eps: float) -> bool:
    has_format = is_channels_last(x) if suggests_channels_last(x) else is_run(x.shape, x.strides)
    has_types = weight and weight.dtype == "float32" and x.dtype != "bfloat16"
    return bool(has_types and has_format and 3 <= len(x.shape) <= 5 and eps >= 0)


def _takes_channels_last_kernel(view: View) -> bool:
    return is_channels_last(view) or (is_run(view.shape, view.strides) and view.strides[1] == 1)


def _are_channels_last(x: View, grad: View) -> bool:
    return _takes_channels_last_kernel(x) and _takes_channels_last_kernel(grad)


def _trained_strides(x: View, grad: View) -> tuple[int, ...]:
    """Of the input's gradient, where aten computes that apart from the sums. The rules differ only
    in dims of size 1."""

    def kernel(view: View) -> str:
        if is_run(view.shape, view.strides):
            return "channels-last" if view.strides[1] == 1 else "contiguous"
        return "channels-last" if len(view.shape) == 4 and is_channels_last(view) else "general"

    if kernel(x) != kernel(grad) or kernel(x) == "general":
        return suggested_strides(x)
    return x.strides if kernel(x) == "channels-last" else contiguous_strides(x.shape)
