"""The two small steps around the softmax that makes a mean loss's gradient. A thread has one item.

Before it, each item gets its share of the mean. After it, the item's log-probability is found from
what the softmax saved, and its share is taken from the gradient at its target.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import get, put
from native_cutedsl.primitives.memory import advance, load_global, store_global, wide
from native_cutedsl.primitives.sizes import Level
from native_cutedsl.ptx import select, smaller
from native_ops_norm.kernels.losses import WIDE_FIELDS, Targets, element_at
from native_ops_norm.spec import LOSS_THREADS, LossSettings, PerItem, SharesSpec


class ItemJob(NamedTuple):
    logits: Any
    strides: Level
    """In bytes, to the next item and to the next class."""
    targets: Targets
    count: Any
    """The address of the number of items that are not ignored."""
    gradient: Any
    small: PerItem


class Shares:
    def __init__(self, spec: SharesSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(
        self,
        logits: Int64,
        target: Int64,
        count: Int64,
        gradient: Int64,
        shares: Int64,
        peaks: Int64,
        logarithms: Int64,
        log_p: Int64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        settings, strides = read_records(table, [LossSettings, Level], WIDE_FIELDS)
        targets, small = (
            Targets(target, Int64(0), settings),
            PerItem(shares, peaks, logarithms, log_p),
        )
        self.shares(ItemJob(logits, strides, targets, count, gradient, small)).launch(
            grid=(cute.ceil_div(settings.items, LOSS_THREADS), 1, 1),
            block=(LOSS_THREADS, 1, 1),
            stream=stream,
        )

    @cute.kernel
    def shares(self, job: ItemJob) -> None:
        self.visit(job)

    def visit(self, job: ItemJob) -> None:
        number, dtype, small = (
            block.index() * LOSS_THREADS + block.thread(),
            self.spec.dtype,
            job.small,
        )
        item = smaller(number, job.targets.settings.items - 1)
        ((of_class, counts),), exists = job.targets.read([item]), number == item
        if self.spec.is_before:
            share = select(counts, 1 / get(load_global, job.count, Float32), 0.0)
            put(store_global, advance(small.shares, item, Int32(4)), [share], "float32", exists)
            return

        share, peak, logarithm = (
            get(load_global, advance(start, item, Int32(4)), Float32) for start in small[:3]
        )
        at_target = (
            job.logits + wide(item) * job.strides.first + wide(of_class) * job.strides.second
        )
        log_p, itemsize = (
            (element_at(at_target, Int32(0), dtype) - peak) - logarithm,
            ITEMSIZE[dtype],
        )
        put(store_global, advance(small.log_p, item, Int32(itemsize)), [log_p], dtype, exists)
        place = wide(item) * wide(job.targets.settings.classes) + wide(of_class)
        slope = cute.math.fma(cute.math.exp(log_p), share, -share)
        put(store_global, job.gradient + place * itemsize, [slope], dtype, exists & counts)
