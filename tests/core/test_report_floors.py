"""What the report says is left. Without a GPU the profiler is real, and the kernels are made up."""

import inspect
import io
import json
import os

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from native_core.tools.console import plain_console
from native_core.tools.report import costliest, tables, times, traffic
from native_core.tools.report.collect import Report
from native_core.torch_private.profiler import OpCall, Operand

pytestmark = pytest.mark.filterwarnings("ignore:CUDA is not available")


def pretend(set_attribute, *ops, transfers=()):
    """Each of these ops launches a kernel of 1 ms, on a GPU that moves a byte in 1 µs."""
    from types import SimpleNamespace

    import torch

    from native_core.tools.report import costliest, times
    from native_core.torch_private import profiler

    def kernels_among(events):
        launchers = [(e.correlation_id(), e.name().removeprefix("aten::")) for e in events]
        return tuple(
            profiler.Kernel((0, 7), at * 10**6, (at + 1) * 10**6, number, op in transfers)
            for at, (number, op) in enumerate(pair for pair in launchers if pair[1] in ops)
        )

    cuda = SimpleNamespace(is_initialized=lambda: True, is_available=lambda: True)
    cuda.is_current_stream_capturing = lambda: False
    gpu = SimpleNamespace(memory_clock_rate=0, memory_bus_width=0)
    set_attribute(times, "torch", SimpleNamespace(cuda=cuda))
    set_attribute(torch.cuda, "synchronize", lambda: None)
    set_attribute(torch.cuda, "get_device_properties", lambda: gpu)
    set_attribute(costliest, "bandwidth_tb_s", lambda *_: 1e-6)
    set_attribute(profiler, "kernels_among", kernels_among)


@pytest.fixture
def watch(registry, monkeypatch):
    def watch(program, *ops, **options):
        pretend(monkeypatch.setattr, *ops, **options)
        report = Report(registry)
        with report.watching():
            program()
        return report.document()

    return watch


def bytes_of(row):
    return round(row["gpu_ms"] * 1000 / row["count"] / row["over_floor"] - costliest.LAUNCH_US)


X, Y, ROW, TABLE = torch.rand(8, 16), torch.rand(8, 16), torch.rand(16), torch.rand(1000, 16)
SIZE, INDEX, MASK = X.nbytes, torch.arange(8), X > 0.5


def backward(function, x=X):
    return lambda: function(x.clone().requires_grad_()).sum().backward()


def adam():
    parameter = X.clone()
    parameter.grad = Y
    torch.optim.Adam([parameter], fused=True).step()


TRAFFIC = {
    "broadcast": ("add", lambda: X + ROW.expand(8, 16), 2 * SIZE + 64),
    "one tensor twice": ("mul", lambda: X * X, 2 * SIZE),
    "python number": ("mul", lambda: MASK * 2.5, 128 + 4 + SIZE),
    "overlapping windows": ("neg", lambda: -ROW.unfold(0, 8, 1), 64 + 9 * 8 * 4),
    "in place": ("add_", lambda: X.clone().add_(Y), 3 * SIZE),
    "untagged activation": ("hardswish_", lambda: F.hardswish(X.clone(), True), 2 * SIZE),
    "overwritten": ("copy_", lambda: X.half(), SIZE + SIZE // 2),
    "out": ("add", lambda: torch.add(X, Y, out=torch.empty(0)), 3 * SIZE),
    "dims and dtype": ("sum", lambda: X.sum([0], dtype=torch.float64), SIZE + 16 * 8),
    "two results": ("topk", lambda: X.topk(2), SIZE + 16 * (4 + 8)),
    "string": ("gelu", lambda: F.gelu(X, approximate="tanh"), 2 * SIZE),
    "factory": ("full", lambda: torch.full((8, 16), 2.0), SIZE),
    "long list": ("cat", lambda: torch.cat([X.clone() for _ in range(40)]), 80 * SIZE),
    "list in place": ("_foreach_mul_", lambda: torch._foreach_mul_([X + 0, Y + 0], 2), 4 * SIZE),
    "optimizer": ("_fused_adam_", adam, 7 * SIZE + 4),
    "gather": ("index_select", lambda: TABLE.index_select(0, INDEX), 2 * SIZE + 64),
    "small table": ("index_select", lambda: X[:1].index_select(0, INDEX * 0), 64 + 64 + SIZE),
    "scatter": ("index_copy_", lambda: TABLE.clone().index_copy_(0, INDEX, X), 2 * SIZE + 64),
    "loss": ("nll_loss_forward", lambda: F.nll_loss(X, INDEX), 8 * 4 + 64 + 2 * 4),
    "whole loss": ("cross_entropy_loss", lambda: F.cross_entropy(X, INDEX), SIZE + 64 + 4),
    "read input": ("gelu_backward", backward(F.gelu), 4 + 2 * SIZE),
    "unread input": ("avg_pool2d_backward", backward(lambda x: F.avg_pool2d(x[None], 2)), 4 + SIZE),
    "depthwise gradient": (
        "convolution_backward",
        backward(lambda x: F.conv1d(x, TABLE[:8, None, :1], groups=8)),
        4 + SIZE + 8 * 4,
    ),
    "mask of results": (
        "native_layer_norm_backward",
        backward(lambda x: F.layer_norm(x, [16])),
        4 + 2 * SIZE + 2 * 8 * 4,
    ),
}


@pytest.mark.parametrize("op, program, expected", TRAFFIC.values(), ids=TRAFFIC)
def test_a_floor_counts_the_bytes_that_must_move(watch, op, program, expected):
    assert bytes_of(watch(program, op)["ops"][op]) == expected


SPARSE, CHARS = X.to_sparse(), torch.ones(32, 32, dtype=torch.int8)
NO_FLOOR = [
    ("mm", lambda: X @ Y.T, "arithmetic"),
    ("_int_mm", lambda: torch._int_mm(CHARS, CHARS), "arithmetic"),
    ("convolution_backward", backward(lambda x: F.conv1d(x, Y[None])), "arithmetic"),
    ("copy_", lambda: X.half(), "transfer"),
    ("nonzero", lambda: X.nonzero(), "unknown"),
    ("index", lambda: TABLE[INDEX], "unknown"),
    ("_index_put_impl_", lambda: TABLE.clone().index_put_([INDEX], X), "unknown"),
    ("_embedding_bag_forward_only", lambda: F.embedding_bag(INDEX[None], TABLE), "unknown"),
    ("neg", lambda: -SPARSE, "unknown"),
    ("prims::neg", lambda: torch.ops.prims.neg(X), "unknown"),
]


@pytest.mark.parametrize("op, program, why", NO_FLOOR, ids=[case[0] for case in NO_FLOOR])
def test_a_floor_that_would_mislead_is_not_given(watch, op, program, why):
    row = watch(program, op, transfers=["copy_"])["ops"][op]["shapes"][0]
    assert (row["over_floor"], row["no_floor"]) == (None, why)


def test_each_form_of_attention_and_convolution_is_arithmetic():
    forms = (
        "_cudnn_attention_backward",
        "_conv_depthwise2d",
        "slow_conv_dilated3d",
        "_slow_conv2d_forward",
    )
    assert all(map(traffic.is_arithmetic, forms))
    assert not traffic.is_arithmetic("_convert_indices_from_coo_to_csr")


@pytest.mark.parametrize(
    "op, arguments, channels",
    [
        ("cudnn_convolution", [(1, 1), (2, 2), (1, 1), 1, False, False, True], 3),
        ("_conv_depthwise2d", [(3, 3), None, (2, 2), (1, 1), (1, 1)], 1),
    ],
)
def test_a_convolution_of_few_channels_has_a_floor(op, arguments, channels):
    x, weight = torch.empty(2, 3, 8, 8), torch.empty(3, channels, 3, 3)
    operands = (Operand(t.dtype, tuple(t.shape), t.stride(), k) for k, t in enumerate((x, weight)))
    call = OpCall(f"aten::{op}", (*operands, *arguments))
    assert traffic.is_thin_convolution(call)
    assert traffic.bytes_moved(call) == x.nbytes + weight.nbytes + x.nbytes // 4


def test_an_ops_time_over_its_floor_includes_the_ops_inside_it(watch):
    ops = watch(lambda: X.clone(), "clone", "copy_")["ops"]
    assert ops["clone"]["gpu_ms"] == ops["copy_"]["gpu_ms"] == 1
    assert ops["clone"]["over_floor"] == pytest.approx(2 * ops["copy_"]["over_floor"])


def test_the_table_has_the_commonest_arguments_of_any_op(watch, override):
    override()

    def program():
        for step in range(300):
            torch.add(X.T, Y.T, alpha=0.1 * step)
        for rows in range(1, 9):
            X[:rows] + ROW
        X.topk(2), torch.cat([X, Y, X], 1)

    document = json.loads(json.dumps(watch(program, "add", "topk", "cat")))
    tables.show(document, plain_console(file := io.StringIO()))
    lines = [" ".join(line.split()) for line in file.getvalue().splitlines()]
    transposed = "float32[16, 8] strides (1, 16)"
    assert f"{transposed}, {transposed} 300 300.00 96.8% 0.7" in lines
    assert "add 308 308.00 99.4% 0.7" in lines and len(document["ops"]["add"]["shapes"]) == 2
    assert "topk 1 1.00 0.3% 1.00 0.00 1.4" in lines
    assert "[float32[8, 16] and 2 more], 1 1 1.00 0.3% 0.4" in lines
    assert "The program is bound by the GPU." in lines


def test_tracing_with_symbolic_sizes_does_not_cost_the_times(watch):
    trace = make_fx(lambda x: torch.topk(x, x.shape[0]), tracing_mode="symbolic")
    document = watch(lambda: (trace(X), -X), "topk", "neg")
    assert document["interruption"] is None and "topk" in document["ops"]


def test_swapped_tensors_pause_the_times_and_do_not_raise(watch, override, monkeypatch):
    override()
    monkeypatch.setattr(times, "CALLS_AFTER_SWAP", 3)

    def program():
        for _ in range(4):
            old = X.clone()
            torch.utils.swap_tensors(old, old.double())
            old.topk(1)
        for _ in range(5):
            X.topk(1), -X

    document = watch(program, "neg")
    assert document["ops"]["neg"]["count"] == 4 and document["interruption"] is None


def test_a_swap_inside_an_op_ends_the_times(watch, override, monkeypatch):
    override()
    monkeypatch.setattr(times, "CALLS_AFTER_SWAP", 1)

    class Swaps(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            torch.utils.swap_tensors(-x, -x)
            return -x.topk(1).values

    document = watch(lambda: Swaps.apply(X), "neg")
    assert document["gpu_ms"] == {"neg": 2} and "swaps tensors" in document["interruption"]


def test_floors_are_found_while_python_exits(python, tmp_path):
    source = f"""
import torch
{inspect.getsource(pretend)}
pretend(setattr, "silu", "native_layer_norm")
from native_core.tools.report.at_exit import write_at_exit
from native_core.routing.startup import active_registry
write_at_exit(active_registry(), __import__("pathlib").Path("."))
torch.nn.functional.silu(torch.nn.functional.layer_norm(torch.ones(8, 16), [16]))
"""
    python.code(source)
    ops = json.loads(next(tmp_path.glob("*.json")).read_text())["ops"]
    assert (bytes_of(ops["silu"]), bytes_of(ops["native_layer_norm"])) == (2 * SIZE, 2 * SIZE + 64)


def report_on(python, tmp_path, source):
    python.code(source, NATIVE_OPS_REPORT=".")
    return json.loads(next(tmp_path.glob("*.json")).read_text())


@pytest.mark.gpu
def test_large_calls_after_a_slow_start_are_near_their_floors(python, tmp_path):
    source = """
        import time, torch
        x = torch.randn(8192, 8192).cuda()
        time.sleep(2)
        torch.utils.swap_tensors(x, x.sin())
        for _ in range(600):
            x.sum(-1)
            x.sin().requires_grad_().cos().backward(x)
        x @ x
    """
    document = report_on(python, tmp_path, source)
    ops = document["ops"]
    # A kernel's time includes any turn that another test's process has on the GPU.
    most = 30 if "PYTEST_XDIST_WORKER" in os.environ else 1.5
    for op in "sin", "sum", "mul":
        assert 0.9 < ops[op]["over_floor"] < most, op
    assert ops["sin"]["shapes"][0]["arguments"] == "float32[8192, 8192]"
    assert (ops["mm"]["no_floor"], ops["copy_"]["no_floor"]) == ("arithmetic", "transfer")
    assert document["busy"]["bound_by"] == "gpu" and document["interruption"] is None


@pytest.mark.gpu
def test_a_small_model_is_bound_by_the_host(python, tmp_path):
    source = """
        import torch
        layer = torch.nn.TransformerEncoderLayer(64, 4, 128).cuda()
        x = torch.randn(1, 1, 64, device="cuda")
        for _ in range(300):
            layer(x)
    """
    assert report_on(python, tmp_path, source)["busy"]["bound_by"] == "host"


@pytest.mark.gpu
def test_two_streams_are_not_busy_for_longer_than_the_program_runs(python, tmp_path):
    source = """
        import pathlib, time, torch
        streams = torch.cuda.Stream(), torch.cuda.Stream()
        start = time.perf_counter()
        for stream in streams * 10:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10**8)
        torch.cuda.synchronize()
        pathlib.Path("seconds").write_text(str(time.perf_counter() - start))
    """
    gpu_ms = sum(report_on(python, tmp_path, source)["gpu_ms"].values())
    assert 0.5 < gpu_ms / 1000 / float((tmp_path / "seconds").read_text()) < 1.01
