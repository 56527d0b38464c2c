"""The table of ops. `import torch` loads this module."""

from native_core.kit import table
from native_core.kit.table import Op


def _public(*names: str) -> tuple[str, ...]:
    return tuple(f"torch.nn.{name}" for name in names)


def _pooling(function: str, module: str, rank: int) -> tuple[str, ...]:
    """A pool of one dim arrives as one of two."""
    ranks = (1, 2) if rank == 2 else (3,)
    names = (name for n in ranks for name in (f"functional.{function}{n}d", f"{module}{n}d"))
    return (*_public(*names), "pooling")


_RESIZING = *_public("functional.interpolate", "Upsample"), "resizing"
_PADDING = *_public("functional.pad"), "padding"
_SAMPLING = _public("functional.grid_sample")
_CONVOLVING = (
    *_public("functional.conv1d", "functional.conv2d", "Conv1d", "Conv2d"),
    *("torch.conv1d", "torch.conv2d", "convolution", "conv"),
)

# A forward op's plan and further names. Its backward op has both names with `_backward` added.
_FORWARD = {
    **{
        f"{prefix}upsample_{mode}{rank}d": (f"resize:{mode}", _RESIZING)
        for prefix, mode in (("", "nearest"), ("_", "nearest_exact"))
        for rank in (1, 2, 3)
    },
    **{
        f"upsample_{name}": ("resize:interpolate", _RESIZING)
        for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")
    },
    **{
        name.format(rank): (f"pool:{function}", _pooling(function, module, rank))
        for name, function, module in (
            ("avg_pool{}d", "avg_pool", "AvgPool"),
            ("max_pool{}d_with_indices", "max_pool", "MaxPool"),
            ("_adaptive_avg_pool{}d", "adaptive_avg_pool", "AdaptiveAvgPool"),
            ("adaptive_max_pool{}d", "adaptive_max_pool", "AdaptiveMaxPool"),
        )
        for rank in (2, 3)
    },
    **{
        f"{name}_pad{rank}d": ("pad:pad", (*_public(f"{name.title()}Pad{rank}d"), *_PADDING))
        for name in ("reflection", "replication")
        for rank in (1, 2, 3)
    },
    "grid_sampler_2d": ("sample:sample", _SAMPLING),
    "cudnn_grid_sampler": ("sample:cudnn_sample", _SAMPLING),
}

# `native-ops warm` covers the workloads, and these.
_WARM = [
    ((64, 64, side, side), call.format(x=x))
    for side in (56, 57)
    for x in ("x", "x.contiguous(memory_format=torch.channels_last)")
    for call in (
        "F.interpolate({x}, scale_factor=2, mode='bilinear')",
        "F.max_pool2d({x}, 2)",
        "F.max_pool2d({x}, 3, 2, 1)",
        "aten.max_pool2d_with_indices_backward({x}, {x}, 1, 1, 0, 1, False, {x}.long())",
    )
]

# Depthwise filters on planes with pieces of each width, and stems. Each call has its gradients.
_CONVOLVE = (
    "aten.convolution_backward(F.conv2d(x, w := x.new_empty({}), None, *(n := {})), x, w, None, "
    "*n[:3], False, [0], n[3], [n[3] > 1, True, False])"
)
_WARM_CONVOLUTIONS = [
    *(
        ((8, 8, side, side), _CONVOLVE.format((8, 1, n, n), ([step] * 2, [n // 2] * 2, [1, 1], 8)))
        for side in (56, 28, 14, 7)
        for n, step in ((3, 1), (3, 2), (5, 1), (5, 2), (7, 1))
    ),
    *(
        ((64, 3, 224, 224), _CONVOLVE.format((64, 3, n, n), ([n] * 2, [0, 0], [1, 1], 1)))
        for n in (7, 14, 16)
    ),
]

_DTYPES = "float32", "bfloat16", "float16"
_FAMILY = "image", "native-ops-image"

_WINDOW_OPS = [
    Op(
        name + suffix,
        plan={"cutedsl": f"native_ops_image.plan.{plan}{suffix}"},
        dtypes=_DTYPES,
        check=f"native_ops_image.check:{plan.partition(':')[2]}{suffix}",
        warm=_WARM if name + suffix == "avg_pool2d" else (),
        variants={"cutedsl": "native_ops_image.variants:variants"},
        needs_gate=True,
        aliases=(*names, *_FAMILY),
    )
    for name, (plan, names) in _FORWARD.items()
    for suffix in ("", "_backward")
]

_CONVOLUTION_OPS = [
    Op(
        name,
        plan={"cutedsl": f"native_ops_image.plan.convolve:{function}"},
        dtypes=_DTYPES,
        check=f"native_ops_image.check:{function}",
        warm=_WARM_CONVOLUTIONS if name == "convolution_backward" else (),
        variants={"cutedsl": "native_ops_image.variants:convolution_variants"},
        needs_gate=True,
        aliases=(*_CONVOLVING, *_FAMILY),
    )
    for name, function in (
        ("_conv_depthwise2d", "depthwise_convolution"),
        ("cudnn_convolution", "cudnn_convolution"),
        ("convolution_backward", "convolution_backward"),
    )
]

OPS = [*_WINDOW_OPS, *_CONVOLUTION_OPS]


def register() -> None:
    table.register(OPS)
