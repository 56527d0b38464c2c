"""`out=` and in-place forms, whose overlap the gate must judge again on every call."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import native_core
from native_core.kit.replaying import in_gate, in_python, replays

both = pytest.mark.parametrize("run", [in_python, in_gate])


def scan(x):
    return x.double().cumsum(1).float()  # which the toy declines


def integers(*shape):
    return torch.randint(9, shape).float()


def outcome(call, memory):
    memory = memory.clone()
    try:
        call(memory)
    except RuntimeError as error:
        return str(error)
    return memory.tolist()


def test_any_two_views_of_one_buffer(toy):
    """One recording after another meets views that are apart, overlap, or are the same."""
    memory = integers(64)

    @settings(max_examples=300)
    @given(st.integers(1, 3), st.integers(2, 5), st.integers(0, 24), st.integers(0, 24))
    def check(rows, n, source, target):
        def call(memory):
            x, out = (memory[at : at + rows * n].view(rows, n) for at in (source, target))
            torch.neg(x, out=out)

        expected = memory.clone()
        expected[target : target + rows * n] = 0 - memory[source : source + rows * n]
        before, found = len(toy.launches), outcome(call, memory)
        apart = abs(source - target) >= rows * n
        assert (len(toy.launches) > before) == apart
        if apart or source == target:
            assert found == expected.tolist()
        else:
            assert "refer to a single memory location" in found

    check()
    assert replays() > 50


@both
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "out",
    [
        lambda x: x,
        lambda x: x.view(-1)[4:].as_strided(x.shape, (7, 1)),
        lambda x: x.view(-1)[35:35],
        lambda x: x.t(),
        lambda x: torch.from_dlpack(x).t(),
    ],
    ids=["itself", "shifted", "grows", "transposed", "another storage"],
)
def test_an_op_that_may_copy_takes_an_out_inside_its_input(toy, run, out):
    original = integers(8, 8)

    def call():
        x = original.clone()
        return torch.cumsum(x, 1, out=out(x))

    if out(original).stride() == (7, 1):  # whose own elements overlap, so only the last counts
        assert run(call)[-1].equal(scan(original)[-1])
    else:
        assert run(call).equal(scan(original))


def test_a_copy_is_worth_it_only_from_the_tables_size(toy):
    for rows in 7, 8, 3, 9:
        before, x, wide = len(toy.launches), integers(rows, 8), torch.zeros(rows, 16)
        torch.cumsum(x, 1, out=wide[:, ::2])
        assert wide[:, ::2].equal(scan(x)) and not wide[:, 1::2].any()
        assert (len(toy.launches) > before) == (rows >= 8)
    assert replays() == 1


@both
def test_in_place_returns_its_argument_and_bumps_its_version(toy, run):
    def call():
        x = torch.ones(2, 4)
        assert x.cumsum_(1) is x and x._version == 1
        return x

    assert run(call).tolist() == [[1, 2, 3, 4]] * 2


def test_kernels_that_cannot_work_in_place_never_do(toy):
    for _ in range(2):
        assert torch.ones(2, 4).neg_().eq(-1).all()
    assert not toy.launches


def test_a_repeated_decline_for_overlap_does_not_hold_for_tensors_apart(toy):
    x, apart = torch.ones(3, 4), torch.empty(3, 4)
    for _ in range(3):
        torch.neg(x, out=x)
    assert toy.launches == []
    torch.neg(x, out=apart)
    assert toy.launches == ["clear_and_negate"]
    assert torch.equal(apart, torch.ones(3, 4))


@both
def test_arguments_that_are_written_and_not_returned(toy, run):
    x = integers(9)
    siblings = torch.zeros(9), torch.zeros(9, dtype=torch.int64)

    def call():
        values, indices = (sibling._lazy_clone() for sibling in siblings)
        assert torch._cummax_helper(x, values, indices, 0) is None
        return values, indices

    values, indices = run(call)
    assert values.equal(x.double().cummax(0).values) and indices.equal(x.double().cummax(0).indices)
    assert not any(sibling.any() for sibling in siblings)
    (record,) = native_core.explain(torch._cummax_helper, x, x, indices, 0)
    assert "shares storage" in record.reason


@both
def test_a_copy_on_write_out_in_the_inputs_storage(toy, run):
    """Giving it memory of its own moves the input too."""
    source = integers(2, 4, 4)

    def call():
        x, out = source._lazy_clone()
        return torch.cumsum(x, 1, out=out)

    original = source.clone()
    assert run(call).equal(scan(source[0])) and source.equal(original)


def test_an_out_on_another_device_is_left_to_aten(toy):
    with pytest.raises(RuntimeError):
        torch.cumsum(integers(2, 4), 1, out=torch.empty(2, 4, device="meta"))
    assert not toy.launches
