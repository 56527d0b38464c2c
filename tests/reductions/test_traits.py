"""The trait protocol. Traits are plain arithmetic, so most of it runs as host code."""

import functools
import math

import pytest
import torch
from cutlass import AddressSpace, Float32, Float64, Int32, Int64, cute

from native_cutedsl.launch import compile_kernel
from native_ops_reductions import traits
from native_ops_reductions.traits import flagged

pytestmark = pytest.mark.compiles

DATA = [0.5, -3.0, 0.0, 2.0, -3.0, 2.0, 1.25, 0.0]
EXPECTED = {
    "SumOps": torch.sum,
    "ProdOps": torch.prod,
    "MeanOps": torch.mean,
    "NanSumOps": torch.nansum,
    "NormOps": torch.linalg.vector_norm,
    "AbsMaxOps": lambda x: x.abs().max(),
    "AbsMinOps": lambda x: x.abs().min(),
    "WelfordOps": torch.var,
    "VarMeanOps": torch.var_mean,
    "AMaxOps": torch.amax,
    "AMinOps": torch.amin,
    "AMinMaxOps": torch.aminmax,
    "ArgMaxOps": torch.argmax,
    "ArgMinOps": torch.argmin,
    "MaxDimOps": lambda x: x.max(0),
    "MinDimOps": lambda x: x.min(0),
    "AllOps": torch.all,
    "AnyOps": torch.any,
    "CountNonzeroOps": torch.count_nonzero,
    "LogSumExpOps": lambda x: x.logsumexp(0),
}


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def on_host(function, count):
    """Compile `function(values)`, which returns numbers, into a function of `count` floats."""
    returned = []

    def doubles(address):
        pointer = cute.make_ptr(Float64, address, AddressSpace.generic)
        return cute.make_tensor(pointer, cute.make_layout(64))

    def body(source, target):
        source, target = doubles(source), doubles(target)
        returned[:] = function([source[i] for i in range(count)])
        for i, value in enumerate(returned):
            target[i] = Float64(value)

    @cute.jit
    def entry(source: Int64, target: Int64):
        body(source, target)

    compiled = compile_kernel(entry, Int64(0), Int64(0), arch="sm_90")

    def run(values):
        source, target = torch.tensor(values, dtype=torch.float64), torch.zeros(64).double()
        compiled(source.data_ptr(), target.data_ptr())
        return target[: len(returned)]

    return run


def test_every_trait_has_an_expected_result():
    assert {name for name in dir(traits) if name.endswith("Ops")} == set(EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("acc", [Float32, Float64])
def test_the_identity_has_the_declared_fields(name, acc):
    trait = getattr(traits, name)(acc=acc)
    assert trait.nfields == len(trait.fdtypes) and trait.fdtypes[0] is acc
    assert tuple(map(type, trait.init())) == trait.fdtypes


@pytest.mark.parametrize("name", EXPECTED)
def test_serial_tree_and_tile_orders_all_give_atens_result(name):
    trait = getattr(traits, name)(acc=Float64)

    def three_orders(values):
        serial = trait.init()
        for i, value in enumerate(values):
            serial = trait.reduce(serial, value, Int32(i))
        leaves = [trait.leaf(value, Int32(i)) for i, value in enumerate(values)]
        backwards = functools.reduce(trait.combine, [*reversed(leaves), trait.init()])
        tile = trait.tile(values, Int32)
        accs = serial, backwards, tile
        return [x for acc in accs for x in as_tuple(trait.project(acc, Int64(len(values))))]

    run = on_host(three_orders, len(DATA))
    with_nans = [*DATA[:3], math.nan, *DATA[4:6], math.nan, DATA[7]]
    for data in DATA, [x or 7.0 for x in DATA], [0.0] * 8, with_nans:
        expected = as_tuple(EXPECTED[name](torch.tensor(data, dtype=torch.float64)))
        expected = torch.stack([value.double() for value in expected]).repeat(3)
        torch.testing.assert_close(run(data), expected, equal_nan=True, rtol=1e-14, atol=1e-14)


@pytest.mark.parametrize("p", [0, 1, 3, 4, 0.5, -2])
def test_a_norm_transforms_in_its_leaf(p):
    trait, data = traits.NormOps(p, acc=Float64), [0.5, -3.0, 0.0 if p >= 0 else 4.0]

    def norm(values):
        leaves = [trait.leaf(value, Int32(0)) for value in values]
        return [trait.project(functools.reduce(trait.combine, leaves), Int64(3))]

    expected = torch.linalg.vector_norm(torch.tensor(data, dtype=torch.float64), p)
    torch.testing.assert_close(on_host(norm, 3)(data)[0], expected)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_subclass_with_its_own_leaf_is_not_bypassed_by_a_tile(name):
    class Flipped(getattr(traits, name)):
        def leaf(self, val, idx):
            return super().leaf(2 - val, idx)

    trait = Flipped(acc=Float64)
    run = on_host(lambda v: as_tuple(trait.project(trait.tile(v, Int32), Int64(8))), 8)
    expected = as_tuple(EXPECTED[name](2 - torch.tensor(DATA, dtype=torch.float64)))
    torch.testing.assert_close(run(DATA), torch.stack([value.double() for value in expected]))
    assert trait.tile_of_bytes is None


def test_the_empty_welford_accumulator_is_an_exact_identity():
    trait = traits.WelfordOps(acc=Float64)

    def both_sides(values):
        leaf, empty = trait.leaf(values[0], Int32(0)), trait.init()
        return (
            *trait.combine(empty, leaf),
            *trait.combine(leaf, empty),
            *trait.combine(empty, empty),
        )

    run = on_host(both_sides, 1)
    for big in 1e20, 1e200:  # the second one's square overflows
        assert run([big]).tolist() == [big, 0, 1, big, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("correction", [2, 5])
def test_a_correction_of_n_or_more_never_gives_a_negative_variance(correction):
    trait = traits.WelfordOps(correction, acc=Float64)
    run = on_host(lambda values: [trait.project(trait.tile(values, Int32), Int64(2))], 2)
    assert run([1.0, 2.0]).item() == math.inf
    assert run([1.0, 1.0]).isnan().item()


@pytest.mark.parametrize(
    "kind, acc, ops",
    [
        (flagged.SumOrMean, Float32, [torch.sum, torch.mean]),
        (flagged.VarOrStd, Float32, [torch.var_mean, torch.std_mean]),
        (flagged.Norm3Or4, Float32, [lambda x: x.norm(3), lambda x: x.norm(4)]),
        (
            flagged.AnyOrAll,
            Int32,
            [lambda x: (x.count_nonzero(), x.any()), lambda x: (x.count_nonzero(), x.all())],
        ),
    ],
)
def test_the_flag_chooses_the_op_at_run_time(kind, acc, ops):
    def reduce(values):
        trait = kind(acc=acc)
        trait.flag = values[0] != 0
        tile = trait.tile([Float32(value) for value in values[1:]], Int32)
        return as_tuple(trait.project(tile, Int64(len(DATA))))

    run = on_host(reduce, 1 + len(DATA))
    for data in DATA, [x or 7.0 for x in DATA], [0.0] * 8:
        for flag, op in enumerate(ops):
            expected = torch.stack([value.float() for value in as_tuple(op(torch.tensor(data)))])
            torch.testing.assert_close(run([flag, *data]).float(), expected)
