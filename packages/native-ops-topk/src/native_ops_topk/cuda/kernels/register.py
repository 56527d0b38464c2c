"""Short rows and small k, without a block barrier. A team of lanes holds a row in registers.

Each lane keeps the maxima of a few groups of its elements. The k-th best of the team's maxima is a
bar that at least k elements reach, and rarely many more. Only those get rank keys and are sorted,
so the work per element is one comparison for the maxima and one against the bar.

Element `4 * quad + slot` of lane `l` has index `4 * (quad * lanes + l) + slot`, and is bit
`4 * quad + slot` of that lane's masks. All teams of a warp take the same branches.
"""

from functools import reduce
from typing import Any

from cutlass import Int32, Int64, Uint32, Uint64, cute

from native_cutedsl import ptx
from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.memory import load_input, load_shared, shared_base, store_shared
from native_ops_topk.cuda.kernels.base import Call, Entry
from native_ops_topk.cuda.kernels.row import CallRow
from native_ops_topk.cuda.spec import Register

THREADS = 128
# Rows have at most 1024 elements, so a narrow key and its index share one word.
_INDEX_BITS = 12
_INDEX_MASK = (1 << _INDEX_BITS) - 1


def _mask(flags: list[Any]) -> Uint32:
    mask = Uint32(0)
    for bit, flag in enumerate(flags):
        text = f"@$1 or.b32 $0, $0, {1 << bit};"
        (mask,) = ptx.emit(text, [Uint32], flag, mask, effects=False, updates=True)
    return mask


class RegisterTopK(Entry):
    def __init__(self, spec: Register) -> None:
        super().__init__(spec)
        self.spec = spec
        self.lanes = spec.lanes
        self.held = 4 * spec.quads
        self.narrow = self.order.key_bits + _INDEX_BITS <= 32
        # The lists of a warp's teams are interleaved, so that they use different banks.
        self.list_step = 2 * warp.SIZE // spec.lanes

    def launch(self, call: Call, smem: Int32, stream: CUstream) -> None:
        teams = THREADS // self.lanes
        self.kernel(call).launch(
            grid=[(call.rows - 1) // teams + 1, 1, 1],
            block=[THREADS, 1, 1],
            smem=2 * self.held * THREADS,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, call: Call) -> None:
        team = block.thread() >> (self.lanes.bit_length() - 1)
        lane = block.thread() & (self.lanes - 1)
        number = block.index() * (THREADS // self.lanes) + team
        row = CallRow.numbered(call, ptx.smaller(number, call.rows - 1), self.order, strided=True)

        values = self.load(row, lane)
        bar = self.find_bar(values, call.k)
        present = self.present(lane, call.n)
        bar_value = self.order.value_of(bar)
        mask = _mask([self.order.may_reach(value, bar_value) for value in values]) & present
        before, count = warp.scan(ptx.popcount(mask), self.lanes)
        if warp.any_lane(count > self.spec.slots * self.lanes):
            mask = self.drop_surplus_ties(values, bar, present, call.k)
            before, count = warp.scan(ptx.popcount(mask), self.lanes)

        listed = shared_base() + block.warp_index() * (2 * self.held * warp.SIZE)
        listed += 2 * (team & (warp.SIZE // self.lanes - 1))
        self.list_indices(mask, lane, listed + before * self.list_step)
        warp.sync()
        self.write(row, lane, self.sort_listed(row, lane, listed, count), number < call.rows)

    @cute.jit
    def load(self, row: CallRow, lane: Int32) -> list[Any]:
        """This lane's values, padded with the worst."""
        call, size = row.call, self.order.itemsize
        offsets = call.x | call.strides[0] | call.strides[1] | call.strides[2]
        values = [self.order.value(Uint32(0))] * self.held  # the DSL wants a type before a branch
        if (call.stride == size) & (((Int32(offsets) | call.n * size) & (4 * size - 1)) == 0):
            values = self.load_quads(row, lane)
        else:
            values = self.load_singly(row, lane)
        return values

    def load_quads(self, row: CallRow, lane: Int32) -> list[Any]:
        size, worst = self.order.itemsize, self.order.worst_word
        address, left = row.start + Int64(4 * size * lane), row.call.n - 4 * lane
        words = []
        for first in range(0, self.held * self.lanes, 4 * self.lanes):
            words += load_input(address + first * size, 4 * size, first < left, worst)
        return self.order.values(words)

    def load_singly(self, row: CallRow, lane: Int32) -> list[Any]:
        size, worst, stride = self.order.itemsize, self.order.worst_word, row.call.stride
        address, left = row.start + Int64(4 * lane) * stride, row.call.n - 4 * lane
        places = [bit // 4 * 4 * self.lanes + bit % 4 for bit in range(self.held)]
        words = [load_input(address + at * stride, size, at < left, worst)[0] for at in places]
        return [self.order.value(word) for word in words]

    def present(self, lane: Int32, n: Int32) -> Uint32:
        """The mask of this lane's elements that are not padding."""
        span = 4 * self.lanes
        last = ptx.smaller(ptx.larger((n & (span - 1)) - 4 * lane, 0), 4)
        count = 4 * (n >> (span.bit_length() - 1)) + last
        return ~ptx.compute("shl.b32", Uint32, -1, count)  # PTX defines a shift by 32

    def find_bar(self, values: list[Any], k: Int32) -> Uint32:
        """The key of the team's k-th best maximum. Neighbours go to different groups, which keeps
        the bar high on smooth data."""
        groups = self.spec.maxima
        maxima = [reduce(self.order.better, values[group::groups]) for group in range(groups)]
        keys = warp.sort_descending([self.order.key(best) for best in maxima], self.lanes)
        key = keys[0]
        for group in range(1, groups):
            key = ptx.select(((k - 1) & (groups - 1)) == group, keys[group], key)
        return warp.broadcast(key, (k - 1) >> (groups.bit_length() - 1), self.lanes)

    @cute.jit
    def drop_surplus_ties(
        self, values: list[Any], bar: Uint32, present: Uint32, k: Int32
    ) -> Uint32:
        """The mask of what beats the bar, and of just enough of the first ties with it."""
        keys = [self.order.key(value) for value in values]
        mask = _mask([key > bar for key in keys]) & present
        ties = _mask([key == bar for key in keys]) & present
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
    def sort_listed(self, row: CallRow, lane: Int32, listed: Int32, count: Int32) -> list[Any]:
        """Sort the candidates. If they do not fit, keep the best k and take in more."""
        slots = self.spec.slots
        best = [Uint32(0) if self.narrow else Uint64(0)] * slots
        taken, kept = Int32(0), Int32(0)
        while warp.any_lane(taken < count):
            places = [slots * lane + slot - kept for slot in range(slots)]
            best = self.refill(row, best, listed + taken * self.list_step, places, count - taken)
            best = warp.sort_descending(best, self.lanes)
            taken += slots * self.lanes - kept
            kept = row.call.k
        return best

    def refill(
        self, row: CallRow, best: list[Any], listed: Int32, places: list[Int32], left: Int32
    ) -> list[Any]:
        fresh = [(place >= 0) & (place < left) for place in places]
        entries = list(zip(places, fresh, strict=True))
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

    def write(self, row: CallRow, lane: Int32, best: list[Any], live: Any) -> None:
        for slot, packed in enumerate(best):
            low, key = (packed, packed >> _INDEX_BITS) if self.narrow else ptx.split(packed)
            rank = len(best) * lane + slot
            row.write(rank, key, Int32(~low & _INDEX_MASK), live & (rank < row.call.k))
