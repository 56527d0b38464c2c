"""The one signature that every top-k kernel is launched with."""

from dataclasses import dataclass

from cutlass import Int32, Int64, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives.order import Order
from native_ops_topk.cuda.spec import TopKSpec


@dataclass(frozen=True)
class Job:
    """Addresses, the `Problem` and the `Grid`.

    Input strides are bytes, and output strides elements. Rows are numbered along three axes, of
    which axis 0 varies fastest.
    """

    x: Int64
    values: Int64
    indices: Int64
    scratch: Int64
    rows: Int32
    n: Int32
    k: Int32
    stride: Int64
    out_stride: Int64
    sizes: tuple[Int32, Int32]
    strides: tuple[Int64, Int64, Int64]
    out_strides: tuple[Int64, Int64, Int64]
    group_bits: Int32
    groups: Int32
    capacity: Int32
    blocks: Int32
    pitch: Int64


class TopK:
    def __init__(self, spec: TopKSpec) -> None:
        self.order = Order(spec.dtype, spec.largest)

    def launch(self, job: Job, smem: Int32, stream: CUstream) -> None:
        raise NotImplementedError

    @cute.jit
    def __call__(
        self,
        x: Int64,
        values: Int64,
        indices: Int64,
        scratch: Int64,
        rows: Int32,
        n: Int32,
        k: Int32,
        stride: Int64,
        out_stride: Int64,
        size0: Int32,
        size1: Int32,
        in0: Int64,
        in1: Int64,
        in2: Int64,
        out0: Int64,
        out1: Int64,
        out2: Int64,
        group_bits: Int32,
        groups: Int32,
        capacity: Int32,
        blocks: Int32,
        smem: Int32,
        pitch: Int64,
        stream: CUstream,
    ) -> None:
        addresses = x, values, indices, scratch
        batch = (size0, size1), (in0, in1, in2), (out0, out1, out2)
        tiling = group_bits, groups, capacity, blocks, pitch
        self.launch(Job(*addresses, rows, n, k, stride, out_stride, *batch, *tiling), smem, stream)
