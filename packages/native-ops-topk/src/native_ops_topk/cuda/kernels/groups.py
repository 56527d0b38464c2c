"""Long rows: read once for the maximum of each group, then select from the best groups only.

Rank groups as elements are ranked: by their best key, then by the lower index. Then the k best
groups hold the k best elements, and the k-th group's rank key is a bar that at least k elements
reach, and on most data few more. A block

1. gets the row's maxima, from its own pass or from a grid-wide one,
2. finds a bar that about k groups reach, and lists those groups,
3. reads them again and collects the elements that reach the bar,
4. sorts those.

If too many reach the bar, as on ascending data, the same search that chose the groups raises it.
Where k is too large for groups to help, every group is chosen and that search does all the work.
An unsorted call then has it find the k-th key exactly, and skips the sort.
"""

from collections.abc import Callable
from functools import partial

import cutlass
from cutlass import Boolean, Int32, Int64, Uint64, cute

from native_cutedsl import ptx
from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.histogram import Histogram, VisitRanked
from native_cutedsl.primitives.memory import (
    load_shared,
    shared_base,
    store_shared,
)
from native_cutedsl.primitives.sizes import KEY_BYTES, histogram_end
from native_cutedsl.primitives.sort import Sorter, load_key
from native_ops_topk.cuda.kernels.base import Call, Entry
from native_ops_topk.cuda.kernels.maxima import GridMaxima
from native_ops_topk.cuda.kernels.row import CallRow
from native_ops_topk.cuda.kernels.selection import (
    BY_WARP,
    CHOSEN,
    COLLECTED,
    Selection,
    count_reaching,
)
from native_ops_topk.cuda.spec import Groups


class GroupsTopK(Entry):
    def __init__(self, spec: Groups) -> None:
        super().__init__(spec)
        self.spec = spec

    def launch(self, call: Call, smem: Int32, stream: CUstream) -> None:
        spec = self.spec
        if spec.split:
            GridMaxima(self.order, spec.strided, spec.overlap).launch(call, stream)
        self.kernel(call).launch(
            grid=[call.rows, 1, 1],
            block=[spec.threads, 1, 1],
            smem=smem,
            min_blocks_per_mp=1024 // spec.threads if spec.threads > 32 else 16,
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            use_pdl=spec.split and spec.overlap,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, call: Call) -> None:
        spec = self.spec
        row = CallRow.numbered(call, block.index(), self.order, spec.strided)
        histogram = Histogram(spec.threads)
        histogram.clear()
        store_shared(histogram.counter(CHOSEN), [0, 0], block.thread() == 0)
        key, index, exists = row.load_ragged(block.thread())
        chosen = shared_base() + histogram_end(spec.threads)
        candidates = chosen + KEY_BYTES * call.capacity
        ragged = ptx.select(exists, row.rank_key(key, index), 0)
        selection = Selection(row, histogram, chosen, candidates, ragged)

        if cutlass.const_expr(spec.sorts):
            self.write_sorted(selection)
        else:
            self.write_unsorted(selection)

    def highest_key(self) -> Uint64:
        return ptx.join(-1, (1 << self.order.key_bits) - 1)

    @cute.jit
    def write_sorted(self, selection: Selection) -> None:
        row, histogram = selection.row, selection.histogram
        call = row.call
        if cutlass.const_expr(self.spec.split):
            block.follow_previous_launch(self.spec.overlap)
            selection.fetch_maxima(call.scratch + Int64(block.index()) * call.pitch)
        elif call.groups > 0:
            selection.compute_maxima()
        block.sync()

        bar, top, total = Uint64(1), self.highest_key(), row.vectors
        if call.groups > 0:
            floor, guess, top = selection.bound_groups()
            # Stopping at a few more than k groups spares the search a second sweep.
            most = call.k + (call.k >> 3) + 4
            bar = histogram.find_bar(selection.sweep_groups, call.k, most, floor, guess, top)
            total = selection.choose_groups(bar) << call.group_log

        sweep = partial(selection.sweep_elements, total)
        bar, count = self.collect_candidates(selection, sweep, bar, top)
        sorter = Sorter(histogram, selection.maxima, selection.chosen, count)
        if call.groups == 0:
            bar, top = sorter.bounds()
        sorter.write_best(call.k, bar, top, row.write_ranked)

    @cute.jit
    def collect_candidates(
        self, selection: Selection, sweep: Callable[[VisitRanked], None], bar: Uint64, top: Uint64
    ) -> tuple[Uint64, Int32]:
        """Fill the buffer with at least k keys, raising the bar if need be."""
        call, histogram = selection.row.call, selection.histogram
        counter = histogram.counter(COLLECTED)
        overflows = (call.groups == 0) & (call.n > call.capacity)
        count = call.capacity + 1
        while count > call.capacity:
            if overflows:
                bar = histogram.find_bar(sweep, call.k, call.capacity, bar, bar, top)
                store_shared(counter, [0], block.thread() == 0)
                block.sync()
            sweep(partial(selection.collect, counter, bar))
            block.sync()
            count = Int32(load_shared(counter, 4)[0])
            overflows = Boolean(True)
        return bar, count

    @cute.jit
    def write_unsorted(self, selection: Selection) -> None:
        """Each warp gets a part of the buffer, and fills it in the order in which it reads.
        No warp races with another, so the output is the same on every run."""
        row, histogram, lane = selection.row, selection.histogram, warp.lane()
        k, own = row.call.k, histogram.counter(BY_WARP + block.warp_index())
        store_shared(own, [0], lane == 0)
        block.sync()
        sweep, bar = partial(selection.sweep_elements, row.vectors), Uint64(1)
        if k < row.call.n:
            bar = histogram.find_bar(sweep, k, k, bar, bar, self.highest_key())

        sweep(partial(count_reaching, own, bar))
        block.sync()
        (earlier,) = load_shared(histogram.counter(BY_WARP + lane), 4, lane < block.warp_index())
        first = warp.reduce("add", earlier)
        block.sync()
        store_shared(own, [first], lane == 0)
        sweep(partial(selection.collect, own, bar))
        block.sync()
        for place in range(block.thread(), k, histogram.threads):
            row.write_ranked(place, load_key(selection.maxima, place), Boolean(True))
