"""Ops that every program calls: the gate screens them. The plans lie at the CPU key."""

import ctypes
import random
from functools import partial

import pytest
import torch

import native_core
from native_core.kit import table
from native_core.kit.replaying import replays
from native_core.plugin import Backend, register_op_override, settings
from native_core.tools.doctor import examine

H100 = pytest.importorskip("native_cutedsl.device").H100
OPS = pytest.importorskip("native_ops_pointwise.ops").OPS
N = 1449  # a square of this side is just large enough


@pytest.fixture
def launches(simulate):
    """The kernels only note their spec, `alpha` and the start of their table."""
    log = []

    def execute(spec, arguments):
        log.append((spec, arguments[5], list((ctypes.c_int64 * 16).from_address(arguments[6]))))

    simulate(OPS, execute, "cutedsl", H100)
    return log


def test_each_op_has_a_typed_kernel(launches):
    for symbol in (symbol for op in OPS for symbol in op.symbols):
        assert "native-ops gate, typed" in torch._C._dispatch_dump(f"aten::{symbol}"), symbol


@pytest.mark.parametrize("boxed", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[2:] * x[0],
        lambda x: x.t() * 1.5,
        lambda x: x[0].expand(N, N) / 1.5,
        lambda x: x[0].expand(N, N) * True,
        lambda x: x[0].expand(N, N) * 1j,
        lambda x: x[0].expand(N, N) * 2**63,
        lambda x: x[0].view(torch.int32).expand(N, N) * 2,
        lambda x: torch.mul(2, x[0].expand(N, N)),
        lambda x: x.t().clone().add_(2, alpha=3),
        lambda x: x / x,
        lambda x: x.t() - x.t()[None],
        lambda x: x.t().clone(),
        lambda x: x.half(),
        lambda x: x.t().bfloat16(),
        lambda x: torch.cat([x, x], 1),
        lambda x: x.view(torch.int32).t().contiguous(),
        lambda x: torch.empty(N, N).copy_(torch._neg_view(x.t())),
        lambda x: torch.empty(N, N, device="meta").copy_(x.t()).shape,
    ],
)
def test_python_never_hears_of(launches, call, boxed):
    class Boxing(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    def run():
        with Boxing() if boxed else torch.no_grad():
            return call(x)

    x = torch.ones(N, N)
    assert native_core.explain(run) == [] and not launches


def test_screened_calls_are_counted_and_get_atens_result(launches):
    x = torch.full((4,), 3.0)
    assert (x * x).tolist() == [9] * 4 and x.mul_(2) is x and x.tolist() == [6] * 4
    ((reason, count),) = native_core.stats()["declined"]["mul.Tensor"].items()
    assert "small" in reason and count == 1 and "div.Tensor" not in native_core.stats()["declined"]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[0] * x,
        lambda x: x[:, :1] - x[0],
        lambda x: x[0].expand(N, N) * 1.5,
        lambda x: torch.mul(x[0].expand(N, N), 3, out=torch.empty(0)),
        lambda x: torch.empty(N, N + 1)[:, 1:].mul_(0.5),
        lambda x: x.double(),
        lambda x: torch.empty(N, N, dtype=torch.half).copy_(x.t()),
        lambda x: torch.empty(N, N, dtype=torch.half) + x,
        lambda x: x.t().contiguous(),
        lambda x: torch.empty(N, N).div_(x[0]),
        lambda x: torch.mul(x, x[0], out=torch.empty(0)),
        lambda x: torch.cat([x[:, 8:], x[:, :8]], 1),
    ],
)
def test_a_broadcast_stride_or_cast_passes_unless_switched_off(launches, call):
    x, before = torch.ones(N, N), replays()
    assert call(x).shape == call(x).shape == (N, N)
    assert len(launches) == 2 and launches[0] == launches[1] and replays() == before + 1
    with native_core.disabled():
        assert native_core.explain(call, x) == []
    assert len(launches) == 2


FOLLOWED = {
    "mul": lambda x: x * x[0],
    "copy_": lambda x: x.double(),
    "cat": lambda x: torch.cat([x[:, 8:], x[:, :8]], 1),
}


@pytest.mark.parametrize("call", FOLLOWED.values(), ids=FOLLOWED)
def test_a_smaller_call_passes_only_soon_after_a_large_one(launches, call):
    def is_taken(rows):
        launches.clear()
        call(x[:rows])
        return bool(launches)

    x, follower, tiny = torch.ones(2048, 1024), 128, 127
    assert not is_taken(follower) and is_taken(2048)
    for _ in range(15):
        assert not is_taken(tiny)
        assert is_taken(follower)
    assert not is_taken(tiny) and not is_taken(follower)

    assert is_taken(2048)
    with native_core.disabled():
        pass
    assert not is_taken(follower)


def test_a_call_follows_only_its_own_op(launches):
    x = torch.ones(2048, 1024)
    x.mul(x[0]), x[:128].add(x[0])
    assert [spec.recipe.kind for spec, _, _ in launches] == ["mul"]


def test_force_lets_small_calls_pass(launches, force):
    torch.ones(2, 4).mul(torch.ones(4)).half()
    assert len(launches) == 2


def test_the_gate_follows_alpha(launches):
    x, row = torch.ones(N, N), torch.ones(N)
    assert x.sub_(row, alpha=0.5) is x and x.sub_(row, alpha=2) is x
    before, alphas = replays(), [0.25, -0.0, 1e-9, 7, 0]
    for alpha in alphas:
        assert x.sub_(row, alpha=alpha) is x
    assert replays() == before + len(alphas)
    assert [repr(alpha) for _, alpha, _ in launches[2:]] == [
        "-0.25",
        "0.0",
        "-1e-09",
        "-7.0",
        "0.0",
    ]


def test_the_gate_follows_a_factor(launches):
    x = torch.ones(N, N + 1)[:, 1:]
    assert x.mul_(0.5) is x and x.mul_(2) is x
    before, factors = replays(), [0.25, -0.0, 1e300, -torch.inf, torch.nan, 7, 0, -(2**53)]
    for factor in factors:
        assert x.mul_(factor) is x
    assert replays() == before + len(factors)
    assert [repr(given) for _, given, _ in launches[2:]] == [repr(float(f)) for f in factors]


def test_a_declined_factor_gets_atens_result_each_time(launches):
    x, factor = torch.ones(N, N + 1)[:, 1:], 2**60 + 2**36 + 1  # as a float64 it is a tie
    with native_core.disabled():
        expected = x * factor
    assert all(torch.equal(x * factor, expected) for _ in range(3)) and not launches
    assert native_core.stats()["declined"]["mul.Tensor"]["the factor would be rounded twice"] == 3
    assert (x * 2).shape == x.shape and len(launches) == 1


def test_the_gate_launches_what_python_would_at_any_size(launches, force):
    rng, memory = random.Random(0), torch.empty(1 << 20)
    calls = [
        lambda x: x * x[:1],
        lambda x: x.transpose(1, 2).contiguous(),
        lambda x: x.permute(2, 0, 1).double(),
        lambda x: torch.cat([x, x[..., :8]], 2),
    ]
    shapes = [[rng.choice([8 * n, n + 8]) for n in rng.sample(range(1, 12), 3)] for _ in range(80)]
    views = [memory[: a * b * c].view(a, b, c) for a, b, c in shapes]
    jobs = [partial(call, x) for call in calls for x in views]
    native_core.explain(lambda: [job() for job in jobs])
    expected, before = launches.copy(), replays()
    launches.clear()
    for job in jobs:
        job()
    assert launches == expected and replays() - before > len(jobs) / 2


def test_a_repeated_layout_is_judged_again_at_each_address(launches, force):
    memory, row = torch.empty(4096), torch.empty(64)
    offsets = [0, 4, 1, 1, 8, 2, 0, 0, 3, 4] * 2
    before = replays()
    for offset in offsets:
        memory[offset:][:2048].view(32, 64).mul(row)
    assert [spec.width for spec, _, _ in launches] == [1 if at % 4 else 4 for at in offsets]
    assert replays() - before == len(offsets) - 2


def test_without_the_gate_nothing_is_installed(registry, reload, tmp_path, monkeypatch):
    class Named(Backend):
        name = "cutedsl"

    monkeypatch.setattr(settings, "gate", False)
    reload(tmp_path)
    registry.backends["cutedsl"] = Named()
    table.register(OPS, "CPU")
    assert registry.routes and not any(route.library for route in registry.routes.values())
    assert "it runs only with the C++ gate" in "\n".join(examine())


def test_exported_programs_keep_plain_aten_ops(launches):
    assert not native_core.native_decomp_table(overrides_only=True)


def test_a_users_own_override_gets_every_call(launches, registry):
    small, large = torch.ones(3), torch.ones(N, N)
    register_op_override(
        "own", "aten", "mul.Tensor", "CPU", lambda a, b: a is b, lambda a, b: a + 6
    )
    assert (small * small).tolist() == [7] * 3 and (small * 2).tolist() == [2] * 3
    assert (large[0].expand(N, N) * 2).min() == 2 and not launches
    ours = registry.routes["aten", "mul.Tensor", "CPU"].overrides[0]
    assert not ours.traceable(large, large[0])
