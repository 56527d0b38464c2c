"""Another library's kernel, launched to overlap ours, must find our results written."""

import pytest
import torch
import torch.nn.functional as F

from native_core.kit.replaying import in_gate, in_python
from native_core.torch_private.aliases import tree_leaves
from native_core.torch_private.testing import stall_stream

pytestmark = pytest.mark.gpu

aten = torch.ops.aten
SAMPLES = 1024


def layer_backward(x, mask):
    saved = [x.new_ones(len(x), 1)] * 2
    return aten.native_layer_norm_backward(x, x, x.shape[1:], *saved, x[0], x[0], mask)


def group_backward(x, mask):
    saved, weight = [x.new_ones(len(x), 1)] * 2, x[0, :, 0].clone()
    return aten.native_group_norm_backward(x, x, *saved, weight, *x.shape, 1, mask)


# Each call has a kernel that is built to overlap, and ends with a kernel of ours.
CALLS = {
    "topk groups": ((4, 1 << 20), lambda x: x.topk(2000)),
    "topk radix": ((1, 1 << 23), lambda x: x.topk(30_000, sorted=False)),
    "topk merges": ((1, 1 << 23), lambda x: x.topk(30_000)),
    "sort onesweep": ((1 << 20,), torch.sort),
    "sort buckets": ((4, 1 << 18), torch.sort),
    "median": ((2, 1 << 22), lambda x: x.median(1)),
    "sum": ((1 << 16, 1024), lambda x: x.sum(0)),
    "cumsum": ((4, 1 << 18), lambda x: x.cumsum(1)),
    "softmax rows": ((2, 1 << 20), lambda x: x.softmax(1)),
    "softmax columns": ((8192, 128), lambda x: x.softmax(0)),
    "group norm": ((2, 4, 1 << 18), lambda x: F.group_norm(x, 1)[0]),
    "layer norm's input": ((8192, 1024), lambda x: layer_backward(x, [True, False, False])),
    "layer norm's weight": ((8192, 1024), lambda x: layer_backward(x, [False, True, True])),
    "group norm's input": ((64, 4, 2048), lambda x: group_backward(x, [True, False, False])),
}


@pytest.fixture(scope="module")
def sample_at_once():
    """Launches a kernel that does not wait for the one before it, and reads words of a tensor."""
    from cutlass import Int64, cute

    from native_cutedsl.device import describe
    from native_cutedsl.launch import CUstream, compile_kernel, scalar_arguments
    from native_cutedsl.primitives import block
    from native_cutedsl.primitives.memory import load_published, store_global, wide

    if not describe(0).can_overlap:
        pytest.skip("needs overlapping launches, from sm_90")

    class Sampler:
        @cute.jit
        def __call__(self, source: Int64, words: Int64, target: Int64, stream: CUstream):
            self.sample(source, words, target).launch(
                grid=(SAMPLES // 32, 1, 1), block=(32, 1, 1), use_pdl=True, stream=stream
            )

        @cute.kernel
        def sample(self, source: Int64, words: Int64, target: Int64):
            number = wide(block.index() * 32 + block.thread())
            word = load_published(source + 4 * (number * words // SAMPLES))
            store_global(target + 4 * number, [word])

    compiled = compile_kernel(Sampler(), *scalar_arguments(Sampler()), arch=describe(0).arch)

    def sample(tensor):
        target = torch.empty(SAMPLES, dtype=torch.int32, device="cuda")
        stream = torch.cuda.current_stream().cuda_stream
        compiled(tensor.data_ptr(), tensor.nbytes // 4, target.data_ptr(), stream)
        return target

    return sample


@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_that_does_not_wait_sees_the_results(force, sample_at_once, name):
    shape, op = CALLS[name]
    for run in [in_python, in_gate] * 3:

        def call():
            x = torch.randn(shape, device="cuda")  # new, or stale memory would hold the answer
            stall_stream(10_000_000)  # so that the sampler is queued before our kernels start
            result = next(leaf for leaf in tree_leaves(op(x)) if leaf is not None)
            return result, sample_at_once(result)

        result, early = run(call)
        torch.cuda.synchronize()
        assert torch.equal(early, sample_at_once(result))
