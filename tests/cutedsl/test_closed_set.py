"""Every kernel that a plan can choose is in its op's list, so it is prebuilt. Nothing is compiled.

The reductions and the image ops have sweeps of their own, in tests/reductions/test_variants.py and
tests/image/test_plan.py.
"""

import random
from functools import cache
from math import prod
from pkgutil import resolve_name

import pytest

from native_core.kit.common import listed_specs
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.plan import Context, Launch, View, contiguous_strides
from native_core.routing.startup import active_registry
from native_cutedsl.device import PREBUILT, RUNS_CODE_OF

ARCHITECTURES = [*PREBUILT, *RUNS_CODE_OF]
CALLS = 2000  # for each package and architecture


class Draw(random.Random):
    """Each method that is named after a package gives the arguments of one of its ops' plans."""

    def flag(self, chance=0.5):
        return self.random() < chance

    def size(self, most):
        return min(int((most + 1) ** self.random()), most)

    def shape(self, ranks=(1, 2, 2, 2, 3, 3, 4, 5), most_bits=30):
        bits, shares = (
            self.uniform(4, most_bits),
            [self.random() for _ in range(self.choice(ranks))],
        )
        steps = self.choice([[1], [4], [16], [16], [1, 2, 16]])
        sizes = (int(2 ** (bits * share / sum(shares))) for share in shares)
        return tuple(max(size // (step := self.choice(steps)), 1) * step for size in sizes)

    def view(self, shape, dtype, plain=0.4):
        """Contiguous, or with its dims in any order, gaps, repeats and any alignment."""
        if self.flag(plain):
            return View(shape, contiguous_strides(shape), dtype)
        order = list(range(len(shape)))[::-1]
        if self.flag():
            self.shuffle(order)
        strides, stride = [0] * len(shape), self.choice([1] * 9 + [2])
        for dim in order:
            strides[dim] = stride * self.flag(0.97)
            stride *= shape[dim] + self.choice([0, 0, 0, 0, 0, 1, 16, 16])
        align = max(self.choice([1, 4, 8, *[16] * 9]), ITEMSIZE[dtype])
        return View(shape, tuple(strides), dtype, align)

    def norm(self, name, dtype):
        shape = self.shape((2, 2, 3, 4))
        x, grad = self.view(shape, dtype), self.view(shape, dtype)
        mask, is_backward = [self.flag(0.7) for _ in range(3)], "backward" in name
        if "loss" in name or "logit" in name or "counted" in name:
            return self.loss(name, x), {}
        if "softmax" in name:
            dim = self.choice([-1, self.randrange(len(shape))])
            if "safe" in name:
                return (x, dim, None), {}
            if is_backward:
                return (grad, x, dim, self.choice([dtype, "float16"])), {}
            return (x, dim, self.flag(0.3)), {}
        if "batch" in name:
            return self.batch_norm(name, x, mask), {}
        if "group" in name:
            groups = self.choice([1, 2, 4, shape[1]])
            sizes = *shape[:2], prod(shape[2:]), groups
            x, weight = self.view(shape, dtype, 0.9), self.view(shape[1:2], dtype)
            saved = self.view((shape[0], groups), dtype, 1)
            if is_backward:
                return (grad, x, saved, saved, weight, *sizes, mask), {}
            return (x, weight, weight, *sizes, 1e-5), {}
        dim, copies = self.randrange(1, len(shape)), 2 if "layer" in name else 1
        weights = [self.view(shape[dim:], dtype) if self.flag(0.9) else None] * copies
        if is_backward:
            saved = [self.view(shape[:dim], "float32", 1)] * copies
            return (grad, x, shape[dim:], *saved, *weights, mask[: copies + 1]), {}
        return (x, shape[dim:], *weights, 1e-5), {}

    def loss(self, name, x):
        target, dtype = (
            self.view((x.shape[0], *x.shape[2:]), "int64"),
            self.choice([x.dtype, "float32"]),
        )
        one, options = self.view((), dtype), (1, -100)
        return {
            "nll_loss2d_forward": (x, target, None, *options),
            "class_losses": (x, target, None, None, *options, 0.0, dtype),
            "loss_and_gradient": (x, target, -100, dtype),
            "scale_counted_rows_": (x, one, target, -100),
            "logit_gradient": (one, x, target, None, None, one, *options, 0.0),
        }.get(name, (x, target, None, *options, 0.0))

    def batch_norm(self, name, x, mask):
        grad, training = self.choice([x, self.view(x.shape, x.dtype)]), self.flag(0.7)
        one, counts = self.view(x.shape[1:2], "float32", 1), self.view((2,), "int32", 1)
        return {
            "native_batch_norm_backward": (grad, x, *[one] * 5, training, 1e-5, mask),
            "cudnn_batch_norm_backward": (x, grad, *[one] * 5, 1e-5, one),
            "batch_norm_stats": (x, 1e-5),
            "batch_norm_elemt": (x, *[one] * 4, 1e-5),
            "batch_norm_backward_reduce": (grad, x, *[one] * 3, *mask),
            "batch_norm_backward_elemt": (grad, x, *[one] * 5, counts),
        }.get(name, (x, *[one] * 4, training, 0.1, 1e-5))

    def sort(self, name, dtype):
        x = self.view(self.shape(), dtype)
        dim = self.randrange(len(x.shape))
        if name == "sort":
            return (x, dim, self.flag()), {}
        if name == "kthvalue":
            return (x, self.size(x.shape[dim]), dim), {}
        dim = self.choice([None, dim, dim, dim])
        if "median" in name:
            return (x, dim), {}
        q = self.choice([0.3, self.view((self.size(20),), dtype)])
        ways = "linear", "lower", "higher", "nearest", "midpoint"
        return (x, q, dim), {"interpolation": self.choice(ways)}

    def scan(self, name, dtype):
        x, options = self.view(self.shape(), dtype), {}
        if name in ("cumsum", "cumprod"):
            options["dtype"] = self.choice([None, dtype, "float32", self.choice(list(ITEMSIZE))])
        return (x, self.choice([-1, self.randrange(len(x.shape))])), options

    def topk(self, name, dtype):
        n = self.size(self.choice([1 << 10, 1 << 14, 1 << 27]))
        x = self.view((self.size(1 << 20), *[self.size(4)] * self.flag(0.2), n), dtype)
        k = self.choice([self.size(n), self.randint(1, n), self.randint(1, min(n, 64))])
        return (x, k, -1, self.flag(), self.flag()), {}

    def index(self, name, dtype):
        x, kind = self.view(self.shape(most_bits=26), dtype, 0.6), self.choice(["int64", "int32"])
        rank, count = len(x.shape), self.size(1 << 20)
        dim, lists = self.choice([-1, self.randrange(rank)]), self.view((count,), kind, 1)
        dense = tuple(count if d == dim % rank else size for d, size in enumerate(x.shape))
        dense = dense if name.startswith("index_") else (*x.shape[:-1], self.size(x.shape[-1]))
        values, each = self.view(dense, dtype, 0.8), self.view(dense, kind, 0.7)
        if self.flag():
            each = each._replace(strides=(*each.strides[:-1], 0))
        if "bag" in name or "embedding" in name:
            return self.embedding(name, self.view((999, self.size(999)), dtype, 0.8), lists), {}
        if name in ("index", "_index_put_impl_"):
            given = [lists._replace(dtype="int64")] * self.randint(2, 4)
            subscripts = self.choice([[lists], [None, lists], given])
            if name == "index":
                return (x, subscripts), {}
            values = self.view((count, *x.shape[len(subscripts) :]), dtype, 0.8)
            return (x, subscripts, values, self.flag(), False), {}
        dims = self.sample(range(rank), self.randint(1, rank))
        reduce = self.choice(["sum", "mean", "amax", "amin"])
        return {
            "roll": (x, [self.choice([1, 2, 4, 16]) for _ in dims], dims),
            "flip": (x, dims),
            "bincount": (lists, None, 0),
            "index_select": (x, dim, lists),
            "index_add": (x, dim, lists, values),
            "index_copy": (x, dim, lists, values),
            "gather": (x, dim, each),
            "scatter_reduce": (x, dim, each, values, reduce),
        }.get(name.rstrip("_"), (x, dim, each, values)), {}

    def embedding(self, name, x, lists):
        mode = self.choice([0, 1])
        if name == "embedding_dense_backward":
            return x, lists._replace(shape=(999,)), 50, -1, self.flag()
        if name == "_embedding_bag_dense_backward":
            return x, lists, lists, lists._replace(shape=(999,)), lists, 50, False, mode, None, -1
        return x, lists, lists, False, mode, False, None, False, -1

    def pointwise(self, name, dtype):
        shape = self.shape((1, 2, 2, 3, 3, 4, 5, 6), 26)
        dtypes = [dtype, dtype, "float32", self.choice(["float16", "bfloat16", "float64"])]
        if name == "cat":
            parts = range(self.choice([1, 2, 2, 3, 4, 5]))
            kinds = self.choice([[dtype], dtypes])
            views = [self.view(shape, self.choice(kinds)) for _ in parts]
            views = self.choice([views, views, views[:1] * 6])
            return (views, self.randrange(len(shape))), {}
        broadcast = tuple(self.choice([1, size, size]) for size in shape)
        if name.startswith(("masked", "where", "neg", "silu", "gelu")):
            x, mask = (
                self.view(shape, dtype.replace("bool", "float32"), 0),
                self.view(broadcast, "bool"),
            )
            options = {"approximate": "tanh"} if "gelu" in name else {}
            others = {"masked": (x, mask, 0.5), "where": (mask, x, x)}
            return others.get(name.partition("_")[0], (x,) * (1 + ("backward" in name))), options
        other = self.view(self.choice([shape, shape, broadcast, ()]), self.choice(dtypes))
        pair = [self.view(shape, dtype), 0.5 if "mul" in name and self.flag(0.3) else other]
        swaps = not name.endswith("_") and pair[1] is other and self.flag(0.3)
        return pair[:: -1 if swaps else 1], {}


def ops_of(package):
    return pytest.importorskip(f"native_ops_{package}.ops").OPS


@cache
def listed(package, arch):
    return listed_specs(ops_of(package), "cutedsl", PREBUILT[RUNS_CODE_OF.get(arch, arch)])


def sweep(package, arch, calls=CALLS):
    """A launch of each kernel of random calls, on whole GPUs and on slices of them."""
    draw, ops, met = Draw(package + arch), ops_of(package), {}
    model = PREBUILT[RUNS_CODE_OF.get(arch, arch)]._replace(arch=arch, capability=int(arch[3:]))
    plans = {op.name: resolve_name(op.plan["cutedsl"]) for op in ops}
    for _ in range(calls):
        op, device = draw.choice(ops), model._replace(sms=draw.randint(4, 200))
        invariant = op.invariant and draw.flag(0.3)
        at = Context(op.name, device, invariant or draw.flag(), invariant=invariant)
        at = at._replace(deterministic=package == "index" and draw.flag(0.3))
        args, options = getattr(draw, package)(op.name, draw.choice(op.dtypes))
        steps = getattr(plans[op.name](at, *args, **options), "launches", ())
        met |= {step.spec: step for step in steps if isinstance(step, Launch)}
    return met


@pytest.mark.any_torch
@pytest.mark.parametrize("package", ["norm", "sort", "scan", "topk", "pointwise", "index"])
def test_random_calls_need_only_listed_kernels_and_most_of_them(package, assert_fits_its_kernel):
    calls = CALLS * (2 if package == "pointwise" else 1)  # which has the most ops
    met = {arch: sweep(package, arch, calls) for arch in ARCHITECTURES}
    for arch, launches in met.items():
        assert launches.keys() - listed(package, arch) == set(), arch
    for launch in met["sm_90"].values():
        assert_fits_its_kernel(launch)
    every = set().union(*(listed(package, arch) for arch in PREBUILT))
    assert len(set().union(*met.values())) > 0.8 * len(every)


def test_every_op_lists_its_kernels():
    ops = [op for op in active_registry().ops if "cutedsl" in op.plan]
    assert ops and [op.name for op in ops if "cutedsl" not in (op.variants or {})] == []


@pytest.mark.parametrize("arch", PREBUILT)
def test_the_first_six_families_list_at_most_3510_kernels(arch):
    """Later ones are limited by the size of the wheels, which scripts/prebuild.py checks."""
    specs = listed_specs(active_registry().ops, "cutedsl", PREBUILT[arch])
    later = [op for op in active_registry().ops if {"batchnorm", "loss", "masks"} & {*op.aliases}]
    later += [*ops_of("index"), *ops_of("image"), *ops_of("optim")]
    assert len(specs - listed_specs(later, "cutedsl", PREBUILT[arch])) <= 3510
