"""The plans of native-ops-index, for an H100: the gate must launch exactly what Python would."""

import ctypes
import random
from functools import partial

import pytest
import torch

import native_core
from native_core.kit.common import plans_of
from native_core.kit.plan import Plan
from native_core.kit.replaying import replays

H100 = pytest.importorskip("native_cutedsl.device").H100
OPS = pytest.importorskip("native_ops_index.ops").OPS
FAMILIES = pytest.importorskip("random_calls").FAMILIES


def layout_of(spec):
    """How many pointers lead a launch's arguments, and how long the table is that ends them."""
    nest = getattr(spec, "nest", None)
    nested = nest and 9 * nest.depth + 3 * nest.indices
    return {
        "PiecesSpec": (6, nested),
        "KeysSpec": (5, nested),
        "TallySpec": (6, nested),
        "StagedSpec": (4, 46),
        "RunsSpec": (9, 44),
        "BagsSpec": (7, 13),
        "RotateSpec": (2, 6 * getattr(spec, "depth", 0)),
        "OnesweepSpec": (7, 31),
    }.get(type(spec).__name__, (3, 31))


def is_taken(call, x):
    return isinstance(plans_of(call, x, "cutedsl", H100, force=True)[-1], Plan)


@pytest.mark.any_torch
@pytest.mark.parametrize("family", ["gather", "scatter"])
def test_random_calls(simulate, force, monkeypatch, family):
    monkeypatch.setattr("random_shapes.MOST_ELEMENTS", 1 << 17)
    monkeypatch.setattr("random_indexing.MOST_ELEMENTS", 1 << 17)
    rng, log = random.Random(family), []
    cases = (FAMILIES[family](rng) for _ in range(500))
    # aten must get no call: it would use the unwritten results of the ops that it is made of.
    calls = [partial(*pair) for pair in (case.prepare("cpu") for case in cases) if is_taken(*pair)]

    def execute(spec, arguments):
        pointers, entries = layout_of(spec)
        table = (ctypes.c_int64 * entries).from_address(arguments[-1])
        log.append((spec, arguments[pointers:-1], list(table)))

    def launched(call):
        log.clear()
        results = torch.utils._pytree.tree_leaves(call())
        return list(log), [(r.dtype, r.shape, r.stride()) for r in results]

    simulate(OPS, execute, "cutedsl", H100)
    expected = []
    records = native_core.explain(lambda: expected.extend(map(launched, calls)))
    assert len(records) > 400 and all(record.kernel for record in records)
    for _ in range(2):  # at first, only the calls that another's recording covers are replayed
        for call, wanted in zip(calls, expected, strict=True):
            assert launched(call) == wanted
    assert replays() > 500
