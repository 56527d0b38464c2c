"""The front end's handling of outputs, on the CPU, with a stable sort standing in for kernels."""

from types import SimpleNamespace

import pytest
import torch

from native_core.plugin import Decline, KernelUnavailable
from native_ops_topk.frontend import Frontend
from native_ops_topk.reference import assert_exact, stable_topk


class SortingTarget:
    """Like a kernel, it writes some outputs before it has read all of its input."""

    plans = 0

    def describe(self, index):
        return "cpu"

    def plan(self, problem, device, force):
        self.plans += 1
        return SimpleNamespace(kernel="sort")

    def prepare(self, plan, problem, index):
        def launch(x, values, indices):
            assert values.is_contiguous() and indices.is_contiguous()
            values.fill_(99), indices.fill_(99)
            for output, result in zip((values, indices), stable_topk(x, problem.k), strict=True):
                output.copy_(result)

        return launch


@pytest.fixture
def frontend():
    return Frontend(SortingTarget())


@pytest.fixture
def x(sample):
    return sample("normal", (4, 10))


def topk_out(frontend, x, k, values, indices):
    plan = frontend.plan_out(x, k, values=values, indices=indices)
    result = frontend.run_out(plan, x, k, values=values, indices=indices)
    assert result[0] is values and result[1] is indices
    return result


def long(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def test_it_may_be_imported_before_torch(python):
    done = python.code(
        """
        import native_ops_topk.frontend, native_core
        assert "topk" in native_core.get_dsl_operations("cutedsl")
        """
    )
    assert "native-ops" not in done.stderr


def test_plans_are_remembered_by_layout(frontend, x):
    for same in (x, x.clone()):
        assert_exact(frontend.run(frontend.plan(same, 3), same, 3), x, 3)
    assert frontend.target.plans == 1
    assert frontend.plan(torch.empty(41)[1:].view(4, 10), 3).problem.align == 4
    assert frontend.target.plans == 2


@pytest.mark.filterwarnings("error")
def test_empty_outputs_are_resized_quietly(frontend, x):
    assert_exact(topk_out(frontend, x, 3, torch.empty(0), long(0)), x, 3)


def test_other_outputs_are_resized_as_aten_does(frontend, x):
    ours, atens = ((torch.empty(7, 2).t(), long(4, 3)) for _ in range(2))
    with pytest.warns(UserWarning, match="was resized"):
        topk_out(frontend, x, 3, *ours)
    with pytest.warns(UserWarning, match="was resized"):
        torch.topk(x, 3, out=atens)
    torch.testing.assert_close(ours, atens, check_stride=True)


def test_strided_outputs_keep_their_gaps(frontend, x):
    wide = torch.zeros(4, 6)
    assert_exact(topk_out(frontend, x, 3, wide[:, ::2], long(3, 4).t()), x, 3)
    assert not wide[:, 1::2].any()


@pytest.mark.filterwarnings("ignore:An output with one or more")
@pytest.mark.parametrize(
    "outputs",
    [
        lambda x: (x.view(-1)[:12].view(4, 3), long(4, 3)),
        lambda x: (x[:, -3:], long(4, 3)),
        lambda x: (x, long(4, 3)),
        lambda x: (x.view(-1)[35:35], long(4, 3)),
        lambda x: (torch.empty(4, 3), x.view(-1)[:24].view(torch.int64).view(4, 3)),
        lambda x: (torch.from_dlpack(x).view(-1)[:12].view(4, 3), long(4, 3)),
    ],
    ids=["prefix", "columns", "itself", "grows", "indices", "another storage"],
)
def test_outputs_that_overlap_the_input(frontend, x, outputs):
    original = x.clone()
    assert_exact(topk_out(frontend, x, 3, *outputs(x)), original, 3)


@pytest.mark.parametrize(
    "values, indices",
    [
        (torch.empty(4, 3, dtype=torch.float64), long(4, 3)),
        (torch.empty(4, 3), long(4, 3).int()),
        (torch.empty(4, 3, device="meta"), long(4, 3)),
        (torch.empty(3).expand(4, 3), long(4, 3)),
    ],
)
def test_unfit_outputs_are_left_to_aten(frontend, x, values, indices):
    assert isinstance(frontend.plan_out(x, 3, values=values, indices=indices), Decline)


def test_small_calls_with_out_are_left_to_aten(frontend, x):
    frontend.target.SMALLEST_WITH_OUT = 41
    assert frontend.plan_out(x, 3, values=torch.empty(0), indices=long(0)).below == 41


def test_an_unavailable_kernel_leaves_the_outputs_alone(frontend, x):
    def unavailable(*_):
        raise KernelUnavailable

    frontend.target.prepare = unavailable
    values = torch.empty(0)
    with pytest.raises(KernelUnavailable):
        topk_out(frontend, x, 3, values, long(0))
    assert values.shape == (0,)


def test_the_check_agrees_with_a_stable_sort(sample, distributions):
    for name in distributions:
        for largest in (True, False):
            x = sample(name, (5, 300), torch.bfloat16)
            assert_exact(stable_topk(x, 40, -1, largest), x, 40, -1, largest)


@pytest.mark.parametrize(
    "values, indices, sorted",
    [([1.0, 0.0], [0, 2], False), ([1.0, 0.0], [0, 1], True), ([-0.0, 1.0], [1, 0], True)],
    ids=["the later tie", "another zero", "out of order"],
)
def test_the_check_rejects(values, indices, sorted):
    x, result = torch.tensor([1.0, -0.0, 0.0]), (torch.tensor(values), torch.tensor(indices))
    with pytest.raises(AssertionError, match="differ"):
        assert_exact(result, x, 2, sorted=sorted)
