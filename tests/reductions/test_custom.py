"""A user's own trait, as docs/traits.md shows it."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from native_core.kit.plan import View
from native_core.plugin import Obstacle, settings
from native_cutedsl import cache
from native_cutedsl.backend import BACKEND
from native_cutedsl.cache import KernelCache
from native_cutedsl.device import H100
from native_cutedsl.launch import compile_kernel, scalar_arguments
from native_ops_reductions import custom, reduce, traits
from native_ops_reductions.custom import plan_trait

MANUAL = Path(__file__).parents[2] / "docs" / "traits.md"


@pytest.fixture
def example(tmp_path):
    """Run the manual's first `blocks` of Python from a file, as the DSL reads source."""

    def run(blocks):
        page = MANUAL.read_text()
        script = tmp_path / "example.py"
        script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)[:blocks]))
        return runpy.run_path(str(script))

    return run


@pytest.mark.gpu
def test_the_manuals_example(example):
    names = example(2)
    x, expected = names["x"].cpu().float(), names["x"].cpu().float().abs() > 3
    assert torch.equal(names["count"].cpu(), expected.sum(-1))
    assert torch.equal(
        names["last"].cpu(), (expected * torch.arange(1, x.shape[-1] + 1)).amax(-1) - 1
    )


@pytest.mark.gpu
def test_a_users_trait_sees_true_indices_on_every_kernel(route, example):
    data = torch.randn(route.outputs, route.count, device="cuda")
    x, dim = route.arrange(data)
    count, last = reduce(example(1)["Outliers"](2.0), x, dim, dtype=(torch.int64, torch.int64))
    beyond = data.cpu().abs() > 2
    assert torch.equal(count.cpu(), beyond.sum(1))
    assert torch.equal(last.cpu(), (beyond * torch.arange(1, route.count + 1)).amax(1) - 1)


@pytest.mark.gpu
def test_equal_traits_share_a_kernel_and_a_changed_one_does_not():
    x, trait = torch.rand(40, 1031, device="cuda"), traits.NormOps(1)
    torch.testing.assert_close(reduce(trait, x, 1), x.norm(1, 1))
    compiled = BACKEND.kernels().info().misses
    reduce(traits.NormOps(1), x[:30], 1)
    assert BACKEND.kernels().info().misses == compiled
    trait.p = 2
    torch.testing.assert_close(reduce(trait, x, 1), x.norm(2, 1))


@pytest.mark.gpu
def test_an_obstacle_is_an_error_with_its_fix(monkeypatch):
    monkeypatch.setattr(BACKEND, "obstacle", lambda: Obstacle("the driver is old", "upgrade it"))
    with pytest.raises(RuntimeError, match="driver is old.*upgrade it"):
        reduce(traits.SumOps(), torch.ones(4, device="cuda"))


@pytest.mark.gpu
def test_empty_and_single_element_inputs():
    x = torch.full((3, 4), 5.0, device="cuda")
    assert reduce(traits.ProdOps(), x[:, :0], 1).tolist() == [1, 1, 1]
    assert reduce(traits.ProdOps(), x[:, :1], 1).tolist() == [5, 5, 5]
    assert reduce(traits.ProdOps(), x[0, 0]).item() == 5
    assert reduce(traits.ProdOps(), x[:0], 1, keepdim=True).shape == (0, 1)


@pytest.mark.gpu
def test_float32_welford_joins_one_huge_element_with_empty_accumulators_exactly():
    x, pair = torch.tensor([1e20], device="cuda"), (torch.float32, torch.float32)
    variance, mean = reduce(traits.VarMeanOps(correction=0), x, dtype=pair)
    assert variance.item() == 0 and mean.item() == x.item()
    assert reduce(traits.VarMeanOps(correction=2), x, dtype=pair)[0].isnan()


@pytest.mark.gpu
def test_bad_calls_say_what_is_wrong():
    x = torch.ones(3, 4, device="cuda")
    with pytest.raises(ValueError, match="out of range"):
        reduce(traits.SumOps(), x, 2)
    with pytest.raises(ValueError, match="must be among"):
        reduce(traits.SumOps(), x.cfloat())
    with pytest.raises(ValueError, match="no gradient"):
        reduce(traits.SumOps(), x.clone().requires_grad_())
    with pytest.raises(RuntimeError, match="a dtype for each"):
        reduce(traits.AMinMaxOps(), x)


def test_a_freed_storage_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)  # a CPU tensor stands in
    x = torch.ones(3, 4)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage is freed"):
        reduce(traits.SumOps(), x)


def test_a_cpu_tensor_or_a_trait_class_is_refused():
    with pytest.raises(ValueError, match="CUDA"):
        reduce(traits.SumOps(), torch.ones(3))
    with pytest.raises(TypeError, match="instance"):
        reduce(traits.SumOps, torch.ones(3))


@pytest.mark.compiles
def test_the_manuals_trait_compiles(example):
    trait, dtypes = example(1)["Outliers"](3.0), (torch.int64, torch.int64)
    (spec,) = plan_trait(trait, View.of(torch.empty(8, 4096)), -1, False, dtypes, H100).specs
    kernel = spec.build()
    assert not spec.persistent
    assert callable(compile_kernel(kernel, *scalar_arguments(kernel), arch="sm_90"))


@pytest.mark.compiles
@pytest.mark.parametrize("policy", ["never", "background"])
def test_a_users_trait_is_compiled_under_any_policy(monkeypatch, policy):
    """A CPU tensor stands in, and the launch is left out."""
    launches = []
    monkeypatch.setattr(settings, "compile", policy)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(BACKEND, "kernels", KernelCache)
    monkeypatch.setattr(cache, "_on_device", lambda function: lambda *_: launches.append(function))
    for module in cache, custom:
        monkeypatch.setattr(module, "describe", lambda index: H100)
    assert reduce(traits.SumOps(), torch.ones(8, 16), 1).shape == (8,)
    assert len(launches) == 1
