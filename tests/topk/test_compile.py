"""Every kernel family compiles for every supported generation, with no GPU."""

from typing import get_args

import pytest

from native_core.kit.plan import Context, View
from native_cutedsl.device import A100, B200, H100
from native_ops_topk.cuda.plan import topk
from native_ops_topk.cuda.spec import TournamentSpec, TournamentStep
from native_ops_topk.ops import DTYPES

pytestmark = [pytest.mark.compiles, pytest.mark.filterwarnings("error::UserWarning")]

# name: (shape, dim, k, family)
CALLS = {
    "register": ((4096, 256), 1, 8, "register"),
    "fused": ((4096, 16384), 1, 32, "groups"),
    "split": ((1, 500_000), 1, 50, "groups"),
    "columns": ((16384, 64), 0, 64, "groups"),
    "unsorted": ((4096, 2000), 1, 1000, "groups"),
    "radix": ((1, 10**7), 1, 20_000, "radix"),
}


@pytest.mark.parametrize("device", [A100, H100, B200], ids=lambda device: device.arch)
@pytest.mark.parametrize("name", CALLS)
def test_compiles(name, device, assert_compiles):
    shape, dim, k, family = CALLS[name]
    # The dtypes and directions take turns, so that each is compiled.
    turn = 3 * list(CALLS).index(name) + device.capability // 10
    dtype = DTYPES[turn % len(DTYPES)]
    arguments = k, dim, turn % 2 == 0, name != "unsorted"
    at = Context("topk", device, force=True)
    chosen = topk(at, View(shape, (shape[1], 1), dtype), *arguments)
    assert chosen.kernel == family
    assert_compiles([chosen.launches[-1].spec], device.arch)


@pytest.mark.parametrize("device", [A100, H100, B200], ids=lambda device: device.arch)
def test_a_tournament_compiles(device, assert_compiles):
    assert_compiles(map(TournamentSpec, get_args(TournamentStep)), device.arch)
