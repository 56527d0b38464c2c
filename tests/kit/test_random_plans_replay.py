"""Indexing and image plans, for an H100: the gate must launch exactly what Python would."""

import ctypes
import random
from functools import partial

import pytest
import torch

import native_core
from native_core.kit.replaying import replays

H100 = pytest.importorskip("native_cutedsl.device").H100
INDEXING = pytest.importorskip("native_ops_index.ops").OPS
IMAGES = [op for op in pytest.importorskip("native_ops_image.ops").OPS if "cudnn" not in op.name]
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
        **dict.fromkeys(["PixelsSpec", "PlanesSpec"], (3, 113)),
        "SampleSpec": (4, 52),
        "CellsSpec": (5, 52),
        "CornersSpec": (6, 52),
        "OnesweepSpec": (7, 31),
    }.get(type(spec).__name__, (3, 31))


def with_every_saved_tensor(call, x):
    """On the CPU, a sum of bags may leave out each index's bag and each bag's size."""
    if "saved" not in call.keywords:
        return partial(call, x)
    indices = call.keywords["i"]
    return partial(
        call, x, saved=[torch.zeros_like(indices), indices.new_ones(len(x)), indices[:0]]
    )


@pytest.mark.any_torch
@pytest.mark.parametrize("family", ["gather", "scatter", "image"])
def test_random_calls(simulate, force, monkeypatch, family):
    monkeypatch.setattr("random_shapes.MOST_ELEMENTS", 1 << 17)
    monkeypatch.setattr("random_indexing.MOST_ELEMENTS", 1 << 17)
    rng, log = random.Random(family), []
    cases = (FAMILIES[family](rng) for _ in range(500))
    # The CPU cannot prepare this op's gradient in half types.
    cases = (case for case in cases if "avg_pool3d" not in case.setup or case.dtype == "float32")
    calls = [with_every_saved_tensor(*case.prepare("cpu")) for case in cases]

    def execute(spec, arguments):
        pointers, entries = layout_of(spec)
        table = (ctypes.c_int64 * entries).from_address(arguments[-1])
        log.append((spec, arguments[pointers:-1], list(table)))

    def launched(call):
        log.clear()
        results = torch.utils._pytree.tree_leaves(call())
        return list(log), [(r.dtype, r.shape, r.stride()) for r in results if r is not None]

    simulate(IMAGES if family == "image" else INDEXING, execute, "cutedsl", H100)
    expected = []
    records = native_core.explain(lambda: expected.extend(map(launched, calls)))
    assert sum(bool(record.kernel) for record in records) > 400
    for _ in range(2):  # at first, only the calls that another's recording covers are replayed
        for call, wanted in zip(calls, expected, strict=True):
            assert launched(call) == wanted
    assert replays() > 500
