"""The emulator on ordinary FlyDSL kernels, each correct and then with a bug planted."""

import os

import pytest
import torch

flyc = pytest.importorskip("flydsl.compiler", reason="needs FlyDSL")
fx = pytest.importorskip("flydsl.expr")
pytestmark = pytest.mark.emulated


@flyc.kernel
def reverse_kernel(x: fx.Tensor, out: fx.Tensor, n: fx.Int32, bug: fx.Constexpr[str]):
    lds = fx.SharedAllocator().allocate(fx.Array[fx.Float32, 128]).peek()
    i = fx.thread_idx.x
    if (i < n) | (bug == "no guard"):
        if (i != 5) | (bug != "unwritten"):
            lds[i + (100 if bug == "past LDS" else 0)] = x[i]
    if fx.const_expr(bug != "no barrier"):
        fx.gpu.barrier()
    if i < n:
        out[i] = lds[n - 1 - i]
        if fx.const_expr(bug == "early reuse"):
            lds[i] = fx.Float32(0)


@flyc.jit
def reverse(x: fx.Tensor, out: fx.Tensor, n: fx.Int32, bug: fx.Constexpr[str]):
    reverse_kernel(x, out, n, bug).launch(grid=1, block=128)


def test_correct_kernel_runs(gpu):
    x, out = torch.randn(100), torch.zeros(100)
    reverse(x, out, 100, "")
    assert torch.equal(out, x.flip(0))
    [launch] = gpu.launches
    assert (launch.grid, launch.block, launch.kernel.arch) == ((1, 1, 1), (128, 1, 1), "gfx950")


@pytest.mark.parametrize("seed", range(4))  # the verdict must not depend on which wave runs first
@pytest.mark.parametrize(
    ("bug", "fault", "message"),
    [
        ("no barrier", "LdsRace", "no barrier between"),
        ("early reuse", "LdsRace", "no barrier between"),
        ("no guard", "OutOfBounds", "4-byte read is outside every tensor"),
        ("past LDS", "OutOfBounds", "512 bytes of LDS"),
        ("unwritten", "UninitialisedLds", "LDS byte 20 "),
    ],
)
def test_planted_bug_is_caught(gpu, testing, bug, fault, message, seed):
    with testing.Emulator(seed=seed) as emulator:
        with pytest.raises(getattr(testing, fault), match=f"{message}.*reverse_kernel.*wave"):
            reverse(torch.randn(100), torch.zeros(100), 100, bug)
    assert not emulator.launches


def test_write_past_a_view_is_caught_and_not_made(gpu, testing):
    storage = torch.zeros(200)
    with pytest.raises(testing.OutOfBounds, match="write .* at byte 396 "):
        reverse(torch.randn(100), storage[:99], 100, "")
    assert not storage[99:].any()


@flyc.kernel
def flip_kernel(x: fx.Tensor, out: fx.Tensor):
    i = fx.block_idx.x * fx.block_dim.x + fx.thread_idx.x
    out[fx.grid_dim.x * fx.block_dim.x - 1 - i] = fx.get_iter(x)[i]


@flyc.jit
def flip(x: fx.Tensor, out: fx.Tensor, threads: fx.Int32):
    flip_kernel(x, out).launch(grid=2, block=(threads,))


def test_gap_in_a_strided_view_is_out_of_bounds(gpu, testing):
    x, out = torch.randn(2, 10), torch.zeros(16)
    with pytest.raises(testing.OutOfBounds, match="at byte 32 "):
        flip(x[:, :8], out, 8)
    gpu.reachable.append(x)
    flip(x[:, :8], out, 8)
    assert torch.equal(out, x.flatten()[:16].flip(0))


def test_block_above_the_kernels_limit_is_refused(gpu, testing):
    with pytest.raises(testing.Fault, match="cannot be launched"):
        flip(torch.zeros(2, 2048), torch.zeros(4096), 2048)


def test_code_for_another_device_is_refused(gpu, testing):
    arguments = torch.ones(2, 8), torch.zeros(16), 8
    compiled = flyc.compile(flip, *arguments)
    compiled(*arguments)
    with testing.Emulator("gfx942"), pytest.raises(testing.Fault, match="gfx950 code .* gfx942"):
        compiled(*arguments)
    gpu.current_device = 1
    with pytest.raises(testing.Fault, match="on device 0 is launched on device 1"):
        compiled(*arguments)


@flyc.kernel
def buffer_kernel(x: fx.Tensor, out: fx.Tensor, max_size: fx.Constexpr[bool]):
    i = fx.thread_idx.x
    source = fx.rocdl.make_buffer_tensor(x, max_size=max_size)
    fx.rocdl.make_buffer_tensor(out)[i] = source[i] + 1.0


@flyc.jit
def add_one(x: fx.Tensor, out: fx.Tensor, max_size: fx.Constexpr[bool]):
    buffer_kernel(x, out, max_size).launch(grid=1, block=64)


def test_buffer_reads_zero_past_its_size_and_faults_past_its_tensor(gpu, testing):
    x, out = torch.randn(40), torch.zeros(64)
    add_one(x, out, False)
    assert torch.equal(out, torch.cat([x, torch.zeros(24)]) + 1)
    with pytest.raises(testing.OutOfBounds, match="buffer_load_dword"):
        add_one(x, out, True)


@flyc.kernel
def float64_kernel(x: fx.Tensor):
    x[fx.thread_idx.x] = x[fx.thread_idx.x] * x[fx.thread_idx.x]


@flyc.jit
def square(x: fx.Tensor):
    float64_kernel(x).launch(grid=1, block=64)


def test_unknown_opcode_raises(gpu, testing):
    with pytest.raises(testing.Unsupported, match="unknown vector opcode 0x281"):  # v_mul_f64
        square(torch.ones(64, dtype=torch.float64))


def test_leaving_restores_torch_and_the_environment(testing, monkeypatch):
    monkeypatch.setenv("ARCH", "x86_64")
    before = dict(os.environ), torch.cuda.get_device_properties
    with testing.Emulator("gfx942", compute_units=3):
        assert torch.cuda.get_device_properties(0).multi_processor_count == 3
    assert (dict(os.environ), torch.cuda.get_device_properties) == before
    with pytest.raises(ValueError, match="gfx1100"):
        testing.Emulator("gfx1100")


@flyc.kernel
def collectives_kernel(x: fx.Tensor, out: fx.Tensor):
    i = fx.thread_idx.x
    out[0, i] = fx.coop.warp_inclusive_scan(x[i], fx.ReductionOp.ADD)
    out[1, i] = fx.coop.warp_reduce(x[i], fx.ReductionOp.MAX)
    out[2, i] = fx.coop.warp_reduce(x[i], fx.ReductionOp.ADD, width=32)
    out[3, i] = fx.gpu.shuffle_xor(x[i], 32, 64)
    out[4, i] = fx.gpu.shuffle_xor(x[i], 16, 64)
    out[5, i] = fx.gpu.shuffle_xor(x[i], 5, 64)


@flyc.jit
def collectives(x: fx.Tensor, out: fx.Tensor):
    collectives_kernel(x, out).launch(grid=1, block=64)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_flydsls_own_collectives(gpu, dtype):
    """They were written against hardware, so they check our reading of the cross-lane moves."""
    pytest.importorskip("flydsl.extension.coop", reason="this FlyDSL has no collectives")
    x, out, lane = torch.randperm(64).to(dtype), torch.zeros(6, 64, dtype=dtype), torch.arange(64)
    collectives(x, out)
    sums = x.view(2, 32).sum(1).repeat_interleave(32)
    expected = x.cumsum(0), x.max().expand(64), sums, x[lane ^ 32], x[lane ^ 16], x[lane ^ 5]
    assert out.tolist() == [row.tolist() for row in expected]
