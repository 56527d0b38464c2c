"""The programs that benchmarks/models.py times: at full size on meta tensors, small on the CPU."""

import importlib
import json
import math
import sys
from collections import Counter
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path

import pytest
import torch
from torch.fx.experimental import _config as meta_settings
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from native_core.kit.common import common_specs, plans_of, specs_of
from native_cutedsl.device import H100

pytest.importorskip("transformers")

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import compiled
    import models
    import repeatable
    from programs import HEADLINE, PROGRAMS, graphs, hash_grid

aten = torch.ops.aten
common = cache(lambda: common_specs("cutedsl", H100))

LIBRARIES = {"timm", "torchvision", "torchmetrics", "diffusers", "torch_geometric"}
# Without data, generation never ends. So many embeddings take it through a prompt and one token.
LOOKUPS = {"llama": 2, "gpt2": 4, "whisper": 2}
# Packages whose kernels each program must reach. A sort's are in the backend.
KERNELS_OF = {
    "fine-tuning": "norm pointwise reductions",
    "prefill": "pointwise reductions",
    "log-probabilities": "norm pointwise reductions",
    "sampling": "cutedsl norm reductions scan topk",
    "convnext-training": "norm pointwise reductions",
    "resnet-training": "image norm",
    "resnet-training-last": "norm",
    "resnet-training-float16": "norm",
    "mobilenet-training": "norm",
    "swin-inference": "norm pointwise",
    "vae-decoding": "norm",
    "semantic-search": "topk",
    "pruning": "cutedsl pointwise",
    "new-lengths": "norm pointwise",
    "short-prefill": "pointwise",
    "short-prefill-qwen": "pointwise",
    "tiny-prefill": "",
    "semantic-search-compiled": "topk",
    "llama-greedy-b1": "",
    "llama-greedy-b32": "reductions",
    "llama-sampling-b1": "norm topk",
    "llama-sampling-b32": "norm reductions topk",
    "llama-beams-b1": "norm topk",
    "llama-beams-b32": "norm topk",
    "gpt2-greedy-b1": "norm",
    "qwen3-moe-prefill": "cutedsl pointwise topk",
    "llama-training": "norm pointwise reductions",
    "sparse-autoencoder": "topk",
    "nearest-neighbours": "topk",
    "olmoe-training": "cutedsl norm pointwise reductions topk",
    "vit-training": "norm reductions",
    "clip-embedding": "norm",
    "resnet-inference": "norm",
    "deeplab-training": "image norm",
    "segformer-training": "image norm pointwise",
    "deformable-attention": "image norm pointwise reductions",
    "feature-resizing": "image",
    "stable-diffusion-training": "norm pointwise",
    "sdxl-denoising": "norm pointwise",
    "whisper-transcription": "norm",
    "wav2vec2-training": "norm",
    "gcn-training": "norm pointwise",
    "gat-training": "norm pointwise reductions",
    "dlrm-training": "pointwise reductions",
    "sasrec-training": "norm",
    "hash-grid-training": "pointwise",
}
# The programs whose models or inputs are written here, at sizes that suit a CPU.
SMALL = {
    "gcn-training": {"nodes": 500, "edges": 4000},
    "gat-training": {"nodes": 500, "edges": 4000},
    "dlrm-training": {"batch": 64, "most_rows": 1000},
    "sasrec-training": {"batch": 1},
    "hash-grid-training": {"rays": 8, "level_rows": 2**10},
    "deformable-attention": {"size": (72, 104)},
    "feature-resizing": {"batch": 1, "side": 8},
}


class Enough(Exception):
    pass


class WithoutData(TorchDispatchMode):
    """Lets a program that looks at its data take a few steps on meta tensors."""

    def __init__(self, lookups):
        super().__init__()
        self.lookups = lookups

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.lookups -= op is aten.embedding.default
        if self.lookups < 0:
            raise Enough
        if op is aten._local_scalar_dense.default and args[0].is_meta:
            return False if args[0].dtype == torch.bool else 1
        if op is aten.multinomial.default:  # the calls that aten makes inside it
            args[0].max(), args[0].min(), args[0].aminmax(), args[0].sum(1)
            return args[0].argmax(-1, keepdim=True)
        if op is aten.masked_select.default:
            return args[0].flatten()
        if op is aten.bincount.default:  # of experts, whose number is its `minlength`
            return args[0].new_empty(args[2])
        if op is aten._ctc_loss.Tensor:
            return args[0].new_empty(args[0].shape[1]), torch.empty_like(args[0])
        if op is aten._ctc_loss_backward.Tensor:
            return torch.empty_like(args[1])
        return op(*args, **(kwargs or {}))


def described(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype, value.device
    return tuple(map(described, value)) if isinstance(value, list | tuple) else repr(value)


class OncePerCall(TorchDispatchMode):
    """Layers repeat their calls, and meta kernels are slow. Only the first of each goes further."""

    def __init__(self):
        super().__init__()
        self.results = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.is_view or not (args and getattr(args[0], "is_meta", False)):
            return op(*args, **kwargs)
        key = op, described(args), described([*kwargs.items()])
        if key not in self.results or torch.Tag.inplace_view in op.tags:
            self.results[key] = op(*args, **kwargs)
            return self.results[key]
        if op.overloadpacket.__name__.endswith("_"):
            return args[0]
        with _disable_current_modes():
            return tree_map_only(
                torch.Tensor, lambda x: x.new_empty_strided(x.shape, x.stride()), self.results[key]
            )


def fused_attention(query, key, value, *args, **kwargs):
    """A GPU runs it as one kernel. On meta tensors, torch would take it apart into our ops."""
    return aten._scaled_dot_product_flash_attention(query, key, value)[0]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Meta tensors get fused attention and optimisers, and a mask of them selects everything."""
    adam = importlib.import_module("torch.optim.adam")
    monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda parameter: None)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", fused_attention)
    monkeypatch.setattr(torch, "compile", lambda function: function)
    with meta_settings.patch(meta_nonzero_assume_all_nonzero=True):
        yield


def set_up(name, device, **sizes):
    try:
        return PROGRAMS[name](device, **sizes)
    except ModuleNotFoundError as error:
        if error.name not in LIBRARIES:
            raise
        pytest.skip(f"needs {error.name}")


def plans(name):
    def run(step):
        lookups = LOOKUPS.get(name.partition("-")[0], 100)
        with OncePerCall(), WithoutData(lookups), suppress(Enough):
            step()

    return plans_of(run, set_up(name, "meta"), "cutedsl", H100)


@pytest.mark.parametrize("name", PROGRAMS)
def test_we_take_its_calls_with_kernels_that_warm_covers(name, as_on_a_gpu, monkeypatch):
    if name == "sparse-autoencoder":  # autocast would give its top-k bfloat16
        linear = torch.nn.functional.linear
        monkeypatch.setattr(torch.nn.functional, "linear", lambda *args: linear(*args).bfloat16())
    asked = plans(name)
    specs = {spec for plan in asked for spec in specs_of(plan)}
    packages = {type(spec).__module__.partition(".")[0].rpartition("_")[2] for spec in specs}
    assert asked and packages >= set(KERNELS_OF[name].split())
    assert specs - common() == set()


@pytest.mark.parametrize("name", SMALL)
def test_each_step_gives_every_weight_a_finite_gradient(name):
    gradients = []

    def keep_gradients(optimiser, *_):
        gradients.append([p.grad.to_dense() for p in optimiser.param_groups[0]["params"]])

    torch.manual_seed(0)
    step = set_up(name, "cpu", **SMALL[name])
    with register_optimizer_step_pre_hook(keep_gradients):
        assert step().isfinite() and step().isfinite()
    first, second = gradients
    assert all(gradient.isfinite().all() and gradient.any() for gradient in first + second)


def test_whisper_writes_as_many_tokens_as_it_is_asked_for():
    step = set_up("whisper-transcription", "cpu", batch=1, new_tokens=3, width=64, layers=1)
    assert step().shape == (1, 1 + 3)  # after the token that starts a text


def test_the_graph_is_simple_and_has_its_stated_size_and_a_heavy_tail():
    torch.manual_seed(0)
    sources, targets = edge_index = graphs.power_law_graph()
    assert edge_index.shape == (2, 2_300_000)
    degrees = targets.bincount()
    assert len(degrees) == 170_000
    forwards, backwards = sources * 170_000 + targets, targets * 170_000 + sources
    assert (sources != targets).all() and (forwards.diff() > 0).all()
    assert forwards.equal(backwards.sort().values)
    assert degrees.median() < 10 and 5000 < degrees.max() < 20_000
    # With an exponent of 2.5, ten times the degree is about 10 ** 1.5 times as rare.
    assert 20 < (degrees > 50).sum() / (degrees > 500).sum() < 50


def test_the_hash_grid_interpolates_between_its_hashed_corners():
    torch.manual_seed(0)
    grid, point = hash_grid.HashGrid(level_rows=64), [0.3, 0.55, 0.9]
    levels = grid.table.detach().normal_().view(16, 64, 2)
    expected = torch.zeros(16, 2)
    for level, resolution in enumerate(grid.resolutions.tolist()):
        place = [resolution * coordinate for coordinate in point]
        for x, y, z in product(*((int(p), int(p) + 1) for p in place)):
            weight = math.prod(1 - abs(p - c) for p, c in zip(place, (x, y, z), strict=True))
            expected[level] += weight * levels[level, (x ^ y * 2654435761 ^ z * 805459861) % 64]
    assert grid.resolutions[[0, -1]].tolist() == [16, 2048]
    torch.testing.assert_close(
        grid(torch.tensor([point]))[0], expected.flatten(), atol=2e-3, rtol=0
    )


def test_the_headline_has_at_least_two_programs_of_each_field():
    assert HEADLINE.keys() <= PROGRAMS.keys()
    assert {field for field, count in Counter(HEADLINE.values()).items() if count >= 2} == {
        "LLM training",
        "LLM inference",
        "mixtures of experts",
        "vision transformers",
        "convolutional classifiers",
        "segmentation or detection",
        "diffusion",
        "speech",
        "graphs",
        "recommendation",
    }


@pytest.fixture
def run_models(monkeypatch, capsys, tmp_path):
    """Run models.py with made-up speed-ups. Gives the programs that it timed, and its last line."""
    speedups = dict.fromkeys(PROGRAMS.values(), 1.0)
    speedups[PROGRAMS["pruning"]] = 0.1  # not a headline program
    speedups[PROGRAMS["prefill"]] = 0.5
    speedups[PROGRAMS["gcn-training"]] = 2.0 ** (len(HEADLINE) + 1)
    monkeypatch.setattr(models, "measure", lambda program, *_: {"speed-up": speedups[program]})

    def run(*arguments):
        saved = tmp_path / "results.json"
        monkeypatch.setattr(sys, "argv", ["models.py", "--json", str(saved), *arguments])
        models.main()
        return list(json.loads(saved.read_text())), capsys.readouterr().out.splitlines()[-1]

    return run


@pytest.mark.parametrize("arguments, programs", [(["--headline"], HEADLINE), ([], PROGRAMS)])
def test_the_summary_is_of_the_headline_programs_alone(run_models, arguments, programs):
    timed, last_line = run_models(*arguments)
    assert timed == list(programs)
    assert last_line.endswith("geometric mean 2.000, median 1.000, lowest 0.500 (prefill)")


def test_a_part_of_the_headline_gets_no_summary(run_models):
    assert run_models("prefill") == (["prefill"], "prefill: speed-up 0.5")


def test_names_do_not_mix_with_the_headline(run_models, capsys):
    with pytest.raises(SystemExit):
        run_models("--headline", "pruning")
    assert "not both" in capsys.readouterr().err


def test_compiled_times_each_way_without_compiling_again(monkeypatch, fresh_dynamo):
    times = {"eager": 3.0, "plain": 2.0, "backend": 1.0}
    ways, real = {}, torch.compile

    def named(step, backend, mode):
        ways[way := real(step, backend=backend, mode=mode)] = backend
        return way

    def seconds(way):
        way()
        return times[{None: "eager", "inductor": "plain", "native_ops": "backend"}[ways.get(way)]]

    monkeypatch.setattr(torch, "compile", named)
    monkeypatch.setattr(compiled, "seconds", seconds)
    matrix = torch.ones(4, 4)
    row = compiled.measure(lambda: matrix @ matrix, turns=6)
    assert {way: row[f"{way} ms"] / 1e3 for way in times} == times
    assert (row["over plain"], row["over eager"], row["calls kept"]) == (2, 3, 0)


def test_a_training_step_under_autocast_is_compiled_once(fresh_dynamo):
    from programs.steps import training_step

    model, graphs = torch.nn.Linear(4, 4), []
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    step = training_step(lambda: model(torch.ones(4)).sum(), optimiser, torch.bfloat16, clip=True)
    step = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
    first = step()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert step() < first and len(graphs) == 1


def test_a_program_that_stock_refuses_in_deterministic_mode_can_still_be_timed():
    def refused():
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        return 1

    assert repeatable.milliseconds_in_the_mode(refused) == math.inf
    assert repeatable.milliseconds_in_the_mode(lambda: 2) == 2000
    with pytest.raises(RuntimeError, match="size of tensor"):
        repeatable.milliseconds_in_the_mode(lambda: torch.ones(2) + torch.ones(3))
    assert not torch.are_deterministic_algorithms_enabled()
