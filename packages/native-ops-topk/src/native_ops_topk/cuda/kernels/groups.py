"""Long rows: read once for the maximum of each group, then select from the best groups only.

Rank groups as elements are ranked: by their best key, then by the lower index. Then the k best
groups hold the k best elements, and the k-th group's rank key is a threshold that at least k
elements reach, and on most data few more. A block

1. gets the row's maxima, from its own pass or from a grid-wide one,
2. finds a threshold that about k groups reach, and lists those groups,
3. reads them again and collects the elements that reach the threshold,
4. sorts those.

If too many reach the threshold, as on ascending data, the same search that chose the groups raises
it. Where k is too large for groups to help, every group is chosen and that search does all the
work. An unsorted call then has it find the k-th key exactly, and skips the sort.
"""

from functools import partial

import cutlass
from cutlass import Boolean, Int32, Int64, Uint64, cute

from native_cutedsl import ptx
from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.histogram import Histogram
from native_cutedsl.primitives.memory import (
    load_shared,
    lone_shared_base,
    store_shared,
)
from native_cutedsl.primitives.sizes import KEY_BYTES, histogram_end
from native_cutedsl.primitives.sort import Sorter, load_key
from native_ops_topk.cuda.kernels.base import Job, TopK
from native_ops_topk.cuda.kernels.maxima import GridMaxima
from native_ops_topk.cuda.kernels.row import JobRow
from native_ops_topk.cuda.kernels.selection import (
    BY_WARP,
    CHOSEN,
    COLLECTED,
    Selection,
    count_reaching,
)
from native_ops_topk.cuda.spec import GroupsSpec


class Groups(TopK):
    def __init__(self, spec: GroupsSpec) -> None:
        super().__init__(spec)
        self.spec = spec

    def launch(self, job: Job, smem: Int32, stream: CUstream) -> None:
        spec = self.spec
        if spec.split:
            GridMaxima(self.order, spec.strided, spec.overlap).launch(job, stream)
        self.kernel(job).launch(
            grid=[job.rows, 1, 1],
            block=[spec.threads, 1, 1],
            smem=smem,
            min_blocks_per_mp=1024 // spec.threads if spec.threads > 32 else 16,
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            use_pdl=spec.split and spec.overlap,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, job: Job) -> None:
        spec = self.spec
        row = JobRow.numbered(job, block.index(), self.order, spec.strided)
        histogram = Histogram(spec.threads, is_lone=True)
        histogram.clear()
        store_shared(histogram.counter(CHOSEN), [0, 0], block.thread() == 0)
        key, index, exists = row.load_ragged(block.thread())
        chosen = lone_shared_base() + histogram_end(spec.threads)
        candidates = chosen + KEY_BYTES * job.capacity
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
        job = row.job
        if cutlass.const_expr(self.spec.split):
            block.follow_previous_launch(self.spec.overlap)
            selection.fetch_maxima(job.scratch + Int64(block.index()) * job.pitch)
        else:
            if job.groups > 0:
                selection.compute_maxima()
            block.sync()

        threshold, top, total = Uint64(1), self.highest_key(), row.vectors
        is_sparse = Boolean(False)
        if job.groups > 0:
            least = job.k + selection.pad_maxima()
            floor, guess, top = selection.bound_groups()
            # Accepting a few more than k groups saves the search a second sweep.
            most = least + (job.k >> 3) + 4
            threshold = histogram.find_bar(selection.sweep_groups, least, most, floor, guess, top)
            total = selection.choose_groups(threshold) << job.group_bits
            # The lowest value is often a mask, of whose ties only the first are wanted.
            is_sparse = (job.group_bits >= 2) & (ptx.split(threshold)[1] > ptx.split(floor)[1])

        bottom, count = self.collect_candidates(selection, total, threshold, top, is_sparse)
        sorter = Sorter(histogram, selection.maxima, selection.chosen, count)
        if job.groups == 0:
            bottom, top = sorter.bounds()
        sorter.write_best(job.k, bottom, top, row.write_ranked)

    @cute.jit
    def collect_candidates(
        self, selection: Selection, total: Int32, threshold: Uint64, top: Uint64, is_sparse: Boolean
    ) -> tuple[Uint64, Int32]:
        """Fill the buffer with at least k keys, raising the threshold if need be. Returns a bound
        below them, and their number. Where the candidates are sparse, most elements need no key."""
        job, histogram = selection.row.job, selection.histogram
        counter, sweep = histogram.counter(COLLECTED), partial(selection.sweep_elements, total)
        overflows = (job.groups == 0) & (job.n > job.capacity)
        bottom, count = threshold, job.capacity + 1
        if is_sparse:
            selection.collect_by_value(total, threshold)
            block.sync()
            count, overflows = Int32(load_shared(counter, 4)[0]), Boolean(True)
            # It takes every tie with the threshold. Later ones come only from groups that beat it.
            bar = ptx.split(threshold)[1]
            bottom = ptx.select(bar == ptx.split(top)[1], threshold, ptx.join(0, bar))
        while count > job.capacity:
            if overflows:
                threshold = histogram.find_bar(
                    sweep, job.k, job.capacity, threshold, threshold, top
                )
                store_shared(counter, [0], block.thread() == 0)
                block.sync()
            sweep(partial(selection.collect, counter, threshold))
            block.sync()
            bottom, count = threshold, Int32(load_shared(counter, 4)[0])
            overflows = Boolean(True)
        return bottom, count

    @cute.jit
    def write_unsorted(self, selection: Selection) -> None:
        """Each warp gets a part of the buffer, and fills it in the order in which it reads.
        No warp races with another, so the output is the same on every run."""
        row, histogram, lane = selection.row, selection.histogram, warp.lane()
        k, own = row.job.k, histogram.counter(BY_WARP + block.warp_index())
        store_shared(own, [0], lane == 0)
        block.sync()
        sweep, threshold = partial(selection.sweep_elements, row.vectors), Uint64(1)
        if k < row.job.n:
            threshold = histogram.find_bar(sweep, k, k, threshold, threshold, self.highest_key())

        sweep(partial(count_reaching, own, threshold))
        block.sync()
        (earlier,) = load_shared(histogram.counter(BY_WARP + lane), 4, lane < block.warp_index())
        first = warp.reduce("add", earlier)
        block.sync()
        store_shared(own, [first], lane == 0)
        sweep(partial(selection.collect, own, threshold))
        block.sync()
        for position in range(block.thread(), k, histogram.threads):
            row.write_ranked(position, load_key(selection.maxima, position), Boolean(True))
