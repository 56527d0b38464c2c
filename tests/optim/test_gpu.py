"""Adam's step and clipping on the GPU: aten's bits, on tensors of any size and alignment."""

import copy
import random

import pytest
import torch
from torch import nn

import native_core
from native_core.kit.conformance import Conformance
from native_core.kit.replaying import assert_same_bits, in_both, in_gate, in_python, replays
from native_core.plugin import Workload, settings
from native_ops_optim.ops import OPS

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("force")]

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ADAM = {"lr": 0.01, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.1, "eps": 1e-8}
SIZES = [0, 1, 7, 896, 2048, 2049, 8191, 8192, 8193, 16384, 3 * 16384 + 5, 200_000]


class TestNorms(Conformance):
    ops = [op for op in OPS if op.name == "_foreach_norm"]
    samples = [
        Workload("two", (70, 640), "bfloat16", "torch._foreach_norm([x, y])", setup="y = like(9)")
    ]
    errors = [
        Workload("", (4, 6), "float32", call)
        for call in (
            "torch._foreach_norm([x, x[:, ::2]])",
            "torch._foreach_norm([x, x.half()])",
            "torch._foreach_norm([x, x.cpu()])",
            "torch._foreach_norm([x], 1)",
            "torch._foreach_norm([x.half()], 2, torch.float32)",
            "torch._foreach_norm([x.int()])",
            "torch._foreach_mul_([x], x[0])",
            "torch._foreach_mul_([x[:1].expand(4, 6)], x[0, 0].clone())",
        )
    ]


def tensors_like(sizes, dtype, rng, is_special=True):
    """Some are out of line. Their magnitudes range widely, and a few are special."""
    limits, tensors = torch.finfo(dtype), []
    special = [0, -0.0, torch.inf, torch.nan, limits.tiny / 4, -limits.max]
    special = torch.tensor(special, device="cuda")
    for size in sizes:
        values = torch.randn(size, device="cuda") * 10 ** rng.uniform(-5, 2)
        if is_special:
            values[::97] = special[torch.randint(6, values[::97].shape)]
        skip = rng.choice([0, 0, 0, 1, 4])
        tensors.append(values.new_full([size + skip + 3], 7, dtype=dtype)[skip:-3].copy_(values))
    return tensors


def assert_updates_as_aten(op, lists, *rest, **options):
    """From Python and from the gate. What lies around each tensor must stay as it was."""

    def memory_after_update():
        own = copy.deepcopy(lists)
        op(*own, *rest, **options)
        storages = (t.new_empty(0).set_(t.untyped_storage()) for tensors in own for t in tensors)
        return torch.cat([storage.float() for storage in storages]).nan_to_num(123, 1e38, -1e38)

    with native_core.disabled():
        expected = memory_after_update()
    assert_same_bits(in_both(memory_after_update, "_f"), expected)


@pytest.mark.parametrize("seed", range(36))
def test_adam_has_atens_bits(ours, seed):
    rng, dtype = random.Random(seed), DTYPES[seed % 3]
    torch.manual_seed(seed)
    sizes, amsgrad = rng.choices(SIZES, k=rng.choice([3, 12, 70])) + [5], seed % 4 == 0
    lists = [tensors_like(sizes, dtype, rng) for _ in range(4 + amsgrad)] + [[]] * (not amsgrad)
    for squares in lists[3] + lists[4]:
        squares.abs_()
    lists.append([torch.tensor(rng.choice([1.0, 2.0, 37.0, 1e5]), device="cuda") for _ in sizes])
    options = ADAM | {"amsgrad": amsgrad, "maximize": rng.random() < 0.3}
    options |= {"weight_decay": rng.choice([0, 0.1]), "beta1": rng.choice([0, 0.9, 0.5])}
    numbers = {"lr": 3e-4, "grad_scale": rng.choice([1024.0, 3.0]), "found_inf": 0.0}
    options |= {k: torch.tensor(v, device="cuda") for k, v in numbers.items() if rng.random() < 0.4}
    op = rng.choice([torch._fused_adam_, torch._fused_adamw_])
    if op is torch._fused_adam_ and options["weight_decay"]:  # where aten has no one set of bits
        ours(lambda: op(*(own := copy.deepcopy(lists)), **options) or own)
    else:
        assert_updates_as_aten(op, lists, **options)


def test_nothing_moves_when_the_scaler_has_found_an_infinity():
    lists = [[torch.rand(10_000, device="cuda")] for _ in range(4)]
    before, one = copy.deepcopy(lists), torch.ones((), device="cuda")
    options = ADAM | {"amsgrad": False, "maximize": False, "grad_scale": 2 * one, "found_inf": one}
    in_both(lambda: torch._fused_adamw_(*lists, [], [one], **options))
    assert_same_bits(lists, before)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("factor", [0.37, 1.0, 0.0, torch.nan])
def test_scaling_has_atens_bits(dtype, factor):
    tensors = tensors_like(SIZES, dtype, random.Random(0))
    factor = torch.tensor(factor, dtype=dtype, device="cuda")
    assert_updates_as_aten(torch._foreach_mul_, [tensors], factor)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("is_special", [False, True])
def test_a_norm_does_not_depend_on_the_rest_of_its_list(ours, dtype, is_special):
    tensors = tensors_like([*SIZES, 5_000_000], dtype, random.Random(1), is_special)
    norms = torch.stack(ours(torch._foreach_norm, tensors))
    alone = torch.stack([torch._foreach_norm([tensor])[0] for tensor in tensors])
    assert_same_bits(alone, norms)


@pytest.mark.parametrize("count", [31, 32, 33, 119, 120, 1024, 1025, 2500])
def test_every_tensor_of_a_long_list_is_found(ours, count):
    tensors = list(torch.rand(count, 24, device="cuda"))
    tensors[count // 2] = torch.rand(100_000, device="cuda")
    ours(torch._foreach_norm, tensors)


def test_a_tensor_of_more_than_2_to_the_31_elements():
    big, small = (torch.zeros(n, dtype=torch.bfloat16, device="cuda") for n in (2**31 + 9000, 4))
    big[-1], small[0] = 3, 5
    in_gate(lambda: torch._foreach_mul_([big, small], big.new_full((), 2)))
    assert [norm.item() for norm in in_both(lambda: torch._foreach_norm([big, small]))] == [12, 20]


@pytest.mark.parametrize("name", ["_foreach_norm", "_foreach_mul"])
def test_opinfo(name, monkeypatch):
    pytest.importorskip("expecttest")
    from torch.testing._internal import common_methods_invocations as database

    infos = *database.foreach_reduce_op_db, *database.foreach_binary_op_db
    (info,) = (info for info in infos if info.name == name)

    def run_samples():
        for sample in info.sample_inputs("cuda", torch.float32, noncontiguous=False):
            if name == "_foreach_norm":
                torch._foreach_norm(sample.input, sample.kwargs.get("ord", 2))
            elif sample.input:
                torch._foreach_mul_(sample.input, torch.rand((), device="cuda"))

    monkeypatch.setattr(settings, "check", True)
    assert any(record.kernel for record in native_core.explain(run_samples))


def small_model():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 8, 1), nn.Flatten(), nn.Linear(288, 300)
    return nn.Sequential(*layers).to("cuda", memory_format=torch.channels_last)


def give_gradients(model, step):
    generator = torch.Generator("cuda").manual_seed(step)
    for weight in model.parameters():
        weight.grad = torch.empty_like(weight).normal_(generator=generator)


@pytest.mark.parametrize("optimiser", [torch.optim.Adam, torch.optim.AdamW])
def test_torchs_optimisers_reach_us_with_a_schedule_and_a_scaler(optimiser):
    def train():
        model, scaler = small_model(), torch.amp.GradScaler()
        update = optimiser(model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.ExponentialLR(update, 0.9)
        scaler.scale(torch.ones((), device="cuda"))
        for step in range(8):
            give_gradients(model, step)
            model[0].bias.grad[0] = torch.inf if step == 3 else 0
            scaler.step(update), scaler.update(), schedule.step()
        return list(model.parameters())

    with native_core.disabled():
        expected = train()
    before = replays()
    assert_same_bits(train(), expected)
    assert replays() >= before + 7


@pytest.mark.parametrize("run", [in_python, in_gate])
def test_a_graph_replays_clipping_and_the_step(run):
    def train(capture):
        model = small_model()
        rate = torch.tensor(0.01, device="cuda")
        update = torch.optim.AdamW(model.parameters(), rate, fused=True, capturable=True)

        def step():
            norm = nn.utils.clip_grad_norm_(model.parameters(), 20.0)
            update.step()
            return norm

        give_gradients(model, 0)
        step()
        step = capture(step)
        for _ in range(5):
            rate *= 0.5
            step()
        return list(model.parameters())

    def captured(step):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run(step)
        other = [torch.ones(9, device="cuda")]
        torch._foreach_norm(other)  # whose table must not reach the graph
        return graph.replay

    def uncaptured(step):
        return step if run is in_python else lambda: (step(), step())

    assert_same_bits(train(captured), train(uncaptured))
