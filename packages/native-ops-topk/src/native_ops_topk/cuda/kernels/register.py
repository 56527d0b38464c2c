"""Short rows and small k, without a block barrier. A team of lanes holds a row in registers.

Each lane keeps the maxima of a few groups of its elements. The k-th best of the team's maxima is a
threshold that at least k elements reach, and rarely many more. Only those get rank keys and are
sorted, so the work per element is one comparison for the maxima and one against the threshold.

Element `4 * quad + item` of lane `l` has index `4 * (quad * lanes + l) + item`, and is bit
`4 * quad + item` of that lane's masks. All teams of a warp take the same branches.
"""

from functools import reduce
from typing import Any

from cutlass import Int32, Int64, Uint32, Uint64, cute

from native_cutedsl import ptx
from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.memory import load_input, load_shared, shared_base, store_shared
from native_ops_topk.cuda.kernels.base import Job, TopK
from native_ops_topk.cuda.kernels.row import JobRow
from native_ops_topk.cuda.spec import RegisterSpec

THREADS = 128
# Rows have at most 1024 elements, so a narrow key and its index share one word.
_INDEX_BITS = 12
_INDEX_MASK = (1 << _INDEX_BITS) - 1


class Register(TopK):
    def __init__(self, spec: RegisterSpec) -> None:
        super().__init__(spec)
        self.spec = spec
        self.lanes = spec.lanes
        self.items = 4 * spec.quads
        self.narrow = self.order.key_bits + _INDEX_BITS <= 32
        # The lists of a warp's teams are interleaved, so that they use different banks.
        self.list_step = 2 * warp.SIZE // spec.lanes

    def launch(self, job: Job, smem: Int32, stream: CUstream) -> None:
        teams = THREADS // self.lanes
        self.kernel(job).launch(
            grid=[(job.rows - 1) // teams + 1, 1, 1],
            block=[THREADS, 1, 1],
            smem=2 * self.items * THREADS,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, job: Job) -> None:
        team = block.thread() >> (self.lanes.bit_length() - 1)
        lane = block.thread() & (self.lanes - 1)
        number = block.index() * (THREADS // self.lanes) + team
        row = JobRow.numbered(job, ptx.smaller(number, job.rows - 1), self.order, strided=True)

        values = self.load(row, lane)
        threshold = self.find_threshold(values, job.k)
        present = self.present(lane, job.n)
        threshold_value = self.order.value_of(threshold)
        mask = (
            ptx.bit_mask([self.order.may_reach(value, threshold_value) for value in values])
            & present
        )
        before, count = warp.scan(ptx.popcount(mask), self.lanes)
        if warp.any_lane(count > self.spec.candidates * self.lanes):
            mask = self.drop_surplus_ties(values, threshold, present, job.k)
            before, count = warp.scan(ptx.popcount(mask), self.lanes)

        listed = shared_base() + block.warp_index() * (2 * self.items * warp.SIZE)
        listed += 2 * (team & (warp.SIZE // self.lanes - 1))
        self.list_indices(mask, lane, listed + before * self.list_step)
        warp.sync()
        self.write(row, lane, self.sort_listed(row, lane, listed, count), number < job.rows)

    @cute.jit
    def load(self, row: JobRow, lane: Int32) -> list[Any]:
        """This lane's values, padded with the value that ranks last."""
        job, size = row.job, self.order.itemsize
        offsets = job.x | job.strides[0] | job.strides[1] | job.strides[2]
        values = [self.order.value(Uint32(0))] * self.items  # the DSL wants a type before a branch
        if (job.stride == size) & (((Int32(offsets) | job.n * size) & (4 * size - 1)) == 0):
            values = self.load_quads(row, lane)
        else:
            values = self.load_singly(row, lane)
        return values

    def load_quads(self, row: JobRow, lane: Int32) -> list[Any]:
        size, worst = self.order.itemsize, self.order.worst_word
        address, left = row.start + Int64(4 * size * lane), row.job.n - 4 * lane
        words = []
        for first in range(0, self.items * self.lanes, 4 * self.lanes):
            words += load_input(address + first * size, 4 * size, first < left, worst)
        return self.order.values(words)

    def load_singly(self, row: JobRow, lane: Int32) -> list[Any]:
        size, worst, stride = self.order.itemsize, self.order.worst_word, row.job.stride
        address, left = row.start + Int64(4 * lane) * stride, row.job.n - 4 * lane
        positions = [bit // 4 * 4 * self.lanes + bit % 4 for bit in range(self.items)]
        words = [load_input(address + at * stride, size, at < left, worst)[0] for at in positions]
        return [self.order.value(word) for word in words]

    def present(self, lane: Int32, n: Int32) -> Uint32:
        """The mask of this lane's elements that are not padding."""
        span = 4 * self.lanes
        last = ptx.smaller(ptx.larger((n & (span - 1)) - 4 * lane, 0), 4)
        count = 4 * (n >> (span.bit_length() - 1)) + last
        return ~ptx.compute("shl.b32", Uint32, -1, count)  # PTX defines a shift by 32

    def find_threshold(self, values: list[Any], k: Int32) -> Uint32:
        """The key of the team's k-th best maximum. Neighbours go to different groups, which keeps
        the threshold high on smooth data."""
        groups = self.spec.maxima
        maxima = [reduce(self.order.better, values[group::groups]) for group in range(groups)]
        keys = warp.sort_descending([self.order.key(best) for best in maxima], self.lanes)
        key = keys[0]
        for group in range(1, groups):
            key = ptx.select(((k - 1) & (groups - 1)) == group, keys[group], key)
        return warp.broadcast(key, (k - 1) >> (groups.bit_length() - 1), self.lanes)

    @cute.jit
    def drop_surplus_ties(
        self, values: list[Any], threshold: Uint32, present: Uint32, k: Int32
    ) -> Uint32:
        """The mask of what beats the threshold, and of just enough of the first ties with it."""
        keys = [self.order.key(value) for value in values]
        mask = ptx.bit_mask([key > threshold for key in keys]) & present
        ties = ptx.bit_mask([key == threshold for key in keys]) & present
        wanted = k - warp.scan(ptx.popcount(mask), self.lanes)[1]
        quad = Uint32(0xF)
        while warp.any_lane((wanted > 0) & (quad != 0)):
            before, total = warp.scan(ptx.popcount(ties & quad), self.lanes)
            mask |= ptx.select(before < wanted, ties & quad, 0)
            wanted -= total
            quad <<= 4
        return mask

    @cute.jit
    def list_indices(self, mask: Uint32, lane: Int32, address: Int32) -> None:
        while mask != 0:
            bit = ptx.compute("bfind.u32", Int32, mask)
            store_shared(address, [(bit & -4) * self.lanes + 4 * lane + (bit & 3)], nbytes=2)
            mask ^= Uint32(1) << Uint32(bit)
            address += self.list_step

    @cute.jit
    def sort_listed(self, row: JobRow, lane: Int32, listed: Int32, count: Int32) -> list[Any]:
        """Sort the candidates. If they do not fit, keep the best k and take in more."""
        candidates = self.spec.candidates
        best = [Uint32(0) if self.narrow else Uint64(0)] * candidates
        taken, kept = Int32(0), Int32(0)
        while warp.any_lane(taken < count):
            positions = [candidates * lane + item - kept for item in range(candidates)]
            best = self.refill(row, best, listed + taken * self.list_step, positions, count - taken)
            best = warp.sort_descending(best, self.lanes)
            taken += candidates * self.lanes - kept
            kept = row.job.k
        return best

    def refill(
        self, row: JobRow, best: list[Any], listed: Int32, positions: list[Int32], left: Int32
    ) -> list[Any]:
        fresh = [(position >= 0) & (position < left) for position in positions]
        entries = list(zip(positions, fresh, strict=True))
        indices = [load_shared(listed + at * self.list_step, 2, new)[0] for at, new in entries]
        # Registers cannot be indexed at run time, so the elements come from the cache again.
        elements = [row.load_element(i, new) for i, new in zip(indices, fresh, strict=True)]
        return [
            ptx.select(new, self.pack(row.key(element), index), old)
            for new, element, index, old in zip(fresh, elements, indices, best, strict=True)
        ]

    def pack(self, key: Uint32, index: Uint32) -> Any:
        low = index ^ _INDEX_MASK
        return key << _INDEX_BITS | low if self.narrow else ptx.join(low, key)

    def write(self, row: JobRow, lane: Int32, best: list[Any], active: Any) -> None:
        for item, packed in enumerate(best):
            low, key = (packed, packed >> _INDEX_BITS) if self.narrow else ptx.split(packed)
            rank = len(best) * lane + item
            row.write(rank, key, Int32(~low & _INDEX_MASK), active & (rank < row.job.k))
