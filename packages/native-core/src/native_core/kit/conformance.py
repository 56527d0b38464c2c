"""The tests that every op on the kit must pass. An op gets them by listing samples, for pytest:

    class TestTril(Conformance):
        ops = OPS
        samples = [Workload("matrix", (300, 512), "float32", "x.tril()")]

Each test proves that the op's kernel ran, from Python and from the gate.
"""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

from native_core.base.settings import settings
from native_core.controls import disabled
from native_core.gate import link
from native_core.kit.common import aten_calls
from native_core.kit.replaying import assert_same_bits, has_gate, in_gate, in_python, replays
from native_core.kit.workloads import Workload
from native_core.observe import explain
from native_core.plan.op import Op
from native_core.runtime import compiling
from native_core.torch_private import testing
from native_core.torch_private.aliases import tree_leaves, tree_map_only
from native_core.torch_private.dispatcher import find_op
from native_core.torch_private.schema import schema_of

# Each makes an `out=` tensor from a result. Our kernels must take the first two, and may the rest.
_OUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "exact": torch.zeros_like,
    "empty": lambda r: r.new_zeros(0),
    "strided": lambda r: r.new_zeros((*r.shape, 2))[..., 0],
    "misaligned": lambda r: r.new_zeros(r.numel() + 1)[1:].view(r.shape),
    "of another shape": lambda r: r.new_zeros(r.numel() + 2),
    "of another dtype": lambda r: torch.zeros_like(r, dtype=torch.complex64),
    # aten's softmax ignores these strides. Past the storage, it can write over a kernel's code.
    "expanded": lambda r: r.new_zeros(r.numel() + 1)[0].expand(r.shape),
    "on the CPU": lambda r: torch.zeros_like(r, device="cpu"),
}
# Added to a dim: steps that keep any alignment, and then some that break it.
_GROWTH = 16, 32, 48, 64, 80, 96, 1, 17


class Conformance:
    ops: Sequence[Op]
    samples: Sequence[Workload]
    """Each makes one call that an op accepts under NATIVE_OPS_FORCE, also if a dim of `x` grows."""
    errors: Sequence[Workload] = ()
    """Calls that must get aten's own error, warning or result."""
    opinfo: Sequence[str] = ()
    """Names in PyTorch's OpInfo database."""
    device = "cuda"

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """A test names the samples that apply to it."""
        in_place = [op.name[:-1] for op in self.ops if op.name.endswith("_")]
        has_out = any(_out_names(f"{op.library}::{s}") for op in self.ops for s in op.symbols)
        choices: dict[str, Callable[[], Iterable[Workload]]] = {
            "case": lambda: self.samples,
            "out_case": lambda: filter(self._out_overload, self.samples if has_out else ()),
            "in_place_case": lambda: (
                c for c in self.samples if in_place and self._op_name(c) in in_place
            ),
            "gpu_case": lambda: self.samples if self.device == "cuda" else (),
            "error": lambda: self.errors,
        }
        for name in choices.keys() & metafunc.fixturenames:
            metafunc.parametrize(name, list(choices[name]()), ids=lambda c: c.name or c.call)
        if "opinfo_name" in metafunc.fixturenames:
            metafunc.parametrize("opinfo_name", self.opinfo)

    @pytest.fixture(autouse=True)
    def _forced(self, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
        monkeypatch.setattr(settings, "force", True)
        with compiling.wait_for_optional():
            yield

    def ready(self, case: Workload, seed: int = 0) -> Callable[[], Any]:
        call, x = case.prepare(self.device, seed)
        return partial(call, x)

    def runs(self, call: Callable[[], Any]) -> Iterator[Any]:
        """The result from Python, and then that of a replay."""
        yield in_python(call)
        _require_gate()
        yield in_gate(call)

    def test_results_are_atens(self, case: Workload, monkeypatch: pytest.MonkeyPatch) -> None:
        call, x = case.prepare(self.device)
        with disabled():
            expected = _layouts(call(x))
        with monkeypatch.context() as patch:
            patch.setattr(settings, "check", True)  # the op's own test of the values
            checked = in_python(partial(call, x))
        assert _layouts(checked) == expected
        for result in self.runs(partial(call, x)):
            assert_same_bits(result, checked)

    def test_the_gate_follows_new_data_and_sizes(self, case: Workload) -> None:
        _require_gate()
        for dim, size in enumerate(case.shape):
            shapes = [(*case.shape[:dim], size + n, *case.shape[dim + 1 :]) for n in (0, *_GROWTH)]
            calls = [
                self.ready(replace(case, shape=shape), seed)
                for seed, shape in enumerate([*shapes, shapes[0]])
            ]
            expected = list(map(in_python, calls))
            before = replays()
            results = [call() for call in calls[:-1]]
            assert replays() > before, f"the plan pins the size of dim {dim}"
            before = replays()
            results.append(calls[-1]())
            assert replays() == before + 1
            assert_same_bits(results, expected)

    @pytest.mark.parametrize("kind", _OUTS)
    def test_out(self, out_case: Workload, kind: str) -> None:
        with_out, expected = self._out_form(out_case)

        def call() -> list[Tensor]:
            outs = list(map(_OUTS[kind], expected))
            assert all(a is b for a, b in zip(tree_leaves(with_out(outs)), outs, strict=True))
            return outs

        records = explain(_outcome, call)
        if kind in ("exact", "empty") or (records and all(record.kernel for record in records)):
            with disabled():
                layouts = _layouts(call())
            for outs in self.runs(call):
                assert _layouts(outs) == layouts
                assert_same_bits(outs, expected, strides=False)
        else:
            self._assert_left_to_aten(call)

    def test_in_place(self, in_place_case: Workload) -> None:
        call, x = in_place_case.prepare(self.device)
        ((op, (first, *args), kwargs),) = aten_calls(call, x)
        expected, original = in_python(partial(call, x)), first.clone()
        method = getattr(getattr(torch.ops, op.namespace), self._op_name(in_place_case) + "_")
        for result in self.runs(lambda: method(testing.lazy_clone(first), *args, **kwargs)):
            assert_same_bits(result, expected, strides=False)
            assert_same_bits(first, original, strides=False)

    def test_inputs_stay_copy_on_write(self, case: Workload) -> None:
        call, x = case.prepare(self.device)
        expected = in_python(partial(call, x))
        x, others = tree_map_only(Tensor, testing.lazy_clone, (x, call.keywords))
        for result in self.runs(partial(call, x, **others)):
            assert_same_bits(result, expected)
            tensors = [leaf for leaf in tree_leaves((x, others)) if isinstance(leaf, Tensor)]
            assert all(map(testing.is_copy_on_write, tensors))

    def test_a_copy_on_write_out_leaves_its_sibling(self, out_case: Workload) -> None:
        with_out, expected = self._out_form(out_case)
        siblings = list(map(torch.zeros_like, expected))
        for outs in self.runs(lambda: with_out(list(map(testing.lazy_clone, siblings)))):
            assert_same_bits(tree_leaves(outs), expected)
            assert_same_bits(siblings, list(map(torch.zeros_like, expected)))

    @pytest.mark.parametrize("run", [in_python, in_gate])
    def test_streams_share_nothing(self, gpu_case: Workload, run: Callable[..., Any]) -> None:
        call, _, source, expected = self._on_other_data(gpu_case)
        streams, results = [torch.cuda.Stream() for _ in range(3)], []
        inputs = [gpu_case.make_input(self.device) for _ in range(6)]
        torch.cuda.synchronize()
        for turn, own in enumerate(inputs):
            with torch.cuda.stream(streams[turn % 3]):
                testing.stall_stream(2_000_000)  # a launch on another stream would overtake this
                results.append(run(partial(call, own.copy_(source))))
        torch.cuda.synchronize()
        assert_same_bits(results, [expected] * len(results))

    @pytest.mark.parametrize("run", [in_python, in_gate])
    def test_graphs_replay_on_new_data(self, gpu_case: Workload, run: Callable[..., Any]) -> None:
        call, x, source, expected = self._on_other_data(gpu_case)
        graph = torch.cuda.CUDAGraph()
        gc.collect()  # an earlier graph that was freed during the capture would spoil it
        with torch.cuda.graph(graph):
            result = run(partial(call, x))
        graph.replay()
        x.copy_(source)
        for _ in range(100):
            graph.replay()
        assert_same_bits(result, expected)

    def test_errors_are_atens(self, error: Workload) -> None:
        for case in self.samples:  # so that the gate has recordings that it could misapply
            self.ready(case)()
        self._assert_left_to_aten(lambda: self.ready(error)())

    def test_opinfo(self, opinfo_name: str, monkeypatch: pytest.MonkeyPatch) -> None:
        calls = [
            partial(info.op, form.input, *form.args, **form.kwargs)
            for info in _opinfos(opinfo_name)
            for dtype in {torch.float32, torch.bfloat16} & info.supported_dtypes(self.device)
            for sample in info.sample_inputs(self.device, dtype)
            for form in (sample, sample.noncontiguous())[: 1 + (dtype == torch.float32)]
        ]
        # Samples may share an argument that the op writes, so each round first restores it.
        given = tree_leaves([(call.args[1:], call.keywords) for call in calls])
        writes = any(op.writes for op in self.ops)
        kept = [(t, t.clone()) for t in given if writes and isinstance(t, Tensor)]

        def run_all() -> list[Any]:
            for tensor, value in kept:
                tensor.copy_(value)
            return [call() for call in calls]

        expected: list[Any] = []
        with monkeypatch.context() as patch:
            patch.setattr(settings, "check", True)  # so an accepted call raises if it is wrong
            records = explain(lambda: expected.extend(run_all()))
        assert any(record.kernel for record in records)
        assert not [r for r in records if "raised" in str(r.reason) or "compile" in str(r.reason)]
        _require_gate()
        assert_same_bits(in_gate(run_all), expected)

        for info in _opinfos(opinfo_name):
            for case in info.error_inputs(self.device) if info.error_inputs_func else ():
                sample = case.sample_input
                for _ in range(2):
                    with pytest.raises(case.error_type, match=case.error_regex or None):
                        info.op(sample.input, *sample.args, **sample.kwargs)

    def _assert_left_to_aten(self, call: Callable[[], Any]) -> None:
        ours = [_outcome(call) for _ in range(2)]  # the gate repeats the second
        with disabled():
            assert ours == [_outcome(call)] * 2

    def _op_name(self, case: Workload) -> str:
        ((op, _, _),) = aten_calls(*case.prepare("meta"), self.ops)
        return str(op.overloadpacket.__name__)

    def _out_overload(self, case: Workload) -> str | None:
        """The overload in the table that takes the sample's arguments, and then `out=` tensors."""
        ((op, _, _),) = aten_calls(*case.prepare("meta"), self.ops)
        for entry in (entry for entry in self.ops if entry.name == self._op_name(case)):
            for name in (f"{entry.library}::{symbol}" for symbol in entry.symbols):
                if _out_names(name) and _inputs(name) == _inputs(op.name()):
                    return name
        return None

    def _out_form(self, case: Workload) -> tuple[Callable[[list[Tensor]], Any], list[Tensor]]:
        """The sample as a function of its `out=` tensors, and its results."""
        name, (call, x) = str(self._out_overload(case)), case.prepare(self.device)
        ((_, args, kwargs),) = aten_calls(call, x)

        def with_out(outs: list[Tensor]) -> Any:
            given = dict(zip(_out_names(name), outs, strict=True))
            return find_op(*name.split("::"))(*args, **kwargs, **given)

        return with_out, tree_leaves(in_python(partial(call, x)))

    def _on_other_data(self, case: Workload) -> tuple[Any, Tensor, Tensor, Any]:
        """The call, its `x`, other values for `x`, and the result for those."""
        _require_gate()
        call, x = case.prepare(self.device)
        source = case.make_input(self.device, seed=1)
        return call, x, source, in_python(partial(call, source))


def _inputs(overload: str) -> list[tuple[str, bool]]:
    """Two overloads may differ only in taking a number or a tensor."""
    return [(p.name, p.is_tensor) for p in schema_of(overload).parameters if not p.is_out]


def _out_names(overload: str) -> list[str]:
    return [parameter.name for parameter in schema_of(overload).parameters if parameter.is_out]


def _require_gate() -> None:
    if not has_gate():
        pytest.skip(f"needs the C++ gate, which `native-ops warm` builds: {link.library()}")


def _layouts(result: Any) -> list[Any]:
    return [None if t is None else (t.dtype, t.shape, t.stride()) for t in tree_leaves(result)]


def _outcome(call: Callable[[], Any]) -> Any:
    """Everything that a caller can see of a call, its error or its warnings included."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call()
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            return type(error), str(error)
    # Which of several values lands in an expanded tensor is a race.
    values = [str(t.tolist()) for t in tree_leaves(result) if t is not None and all(t.stride())]
    return values, _layouts(result), [str(warning.message) for warning in caught]


def _opinfos(name: str) -> list[Any]:
    pytest.importorskip("expecttest")
    found = [i for i in testing.opinfos() if i.name == name and i.variant_test_name != "binary"]
    assert found, f"OpInfo has no {name}"
    return found
