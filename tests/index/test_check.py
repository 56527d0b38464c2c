"""Each check accepts the CPU's result, and refuses it with one element changed."""

import pytest
import torch

from native_ops_index import check

aten = torch.ops.aten
generator = torch.Generator().manual_seed(0)
X, VALUES = (torch.randn(rows, 6, generator=generator) for rows in (9, 40))
ROWS = torch.randint(8, (40,), generator=generator)
EACH, OFFSETS = ROWS[:, None].expand(40, 6), torch.tensor([0, 0, 7])


def bag_gradient(mode):
    result, *saved = aten._embedding_bag(X, ROWS, OFFSETS, False, mode, False, None, False, 3)
    return aten._embedding_bag_dense_backward, result, ROWS, *saved, 9, False, mode, None, 3


CALLS = [
    (check.gather, aten.gather, X, 0, EACH),
    (check.index_add, aten.index_add, X, 0, ROWS, VALUES),
    (check.scatter_add, aten.scatter_add, X, 0, EACH, VALUES),
    (check.scatter_reduce, aten.scatter_reduce, X, 0, EACH, VALUES, "mean"),
    (check.scatter_reduce, aten.scatter_reduce, X, 0, EACH, VALUES, "amin"),
    (check.scatter, aten.scatter, X, 0, EACH[:30], VALUES),
    (check.scatter, aten.scatter, X, 0, EACH, 1),
    (check.index_copy, aten.index_copy, X, 0, ROWS, VALUES),
    (check.index_put, aten.index_put, X, [ROWS], VALUES[0], False),
    (check.index_put, aten.index_put, X, [ROWS], VALUES, True),
    (check.embedding_backward, aten.embedding_dense_backward, VALUES, ROWS, 9, 2, True),
    (check.embedding_bag, aten._embedding_bag, X, ROWS, OFFSETS, False, 1),
    *((check.bag_backward, *bag_gradient(mode)) for mode in range(3)),
    (check.bincount, aten.bincount, ROWS, VALUES[:, 0]),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0].__name__)
@pytest.mark.parametrize("position", [0, -1], ids=["written", "left alone"])
def test_one_wrong_element_is_found(call, position):
    verify, op, *args = call
    result = op(*args)
    verify(result, op, *args)
    (result if torch.is_tensor(result) else result[0]).view(-1)[position] += 0.001
    with pytest.raises(AssertionError, match="1 results"):
        verify(result, op, *args)


def test_only_in_deterministic_mode_must_the_last_write_win(request):
    first_wins = X.index_copy(0, ROWS.flip(0), VALUES.flip(0))
    check.index_copy(first_wins, None, X, 0, ROWS, VALUES)
    request.getfixturevalue("deterministic")
    with pytest.raises(AssertionError, match="not what was written"):
        check.index_copy(first_wins, None, X, 0, ROWS, VALUES)
