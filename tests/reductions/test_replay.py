"""Core's C++ gate repeats our launches without Python."""

import pytest

pytestmark = pytest.mark.gpu

BUILD = "from native_core.gate.build import build; build()"
SCRIPT = """
import torch
from native_ops_reductions.plan import Plan

entered, run = [], Plan.run
Plan.run = lambda plan, *arguments: entered.append(plan.kernel) or run(plan, *arguments)
x, y = torch.randn(2, 4096, 1024, device="cuda")
calls = [
    lambda x: [x.sum(0)],
    lambda x: x.view(-1, 16).max(1, keepdim=True),
    lambda x: torch.var_mean(x, correction=0.5),
]
for call in calls:
    first, other, again = call(x), call(y), call(x)
    assert all(map(torch.equal, first, again)), (first, again)
    torch.testing.assert_close([t.cpu() for t in other], list(call(y.cpu())), rtol=1e-4, atol=1e-3)
assert len(entered) == len(calls), entered
"""


def test_replayed_calls_give_the_same_results(python, tmp_path):
    for script in BUILD, SCRIPT:
        python.code(script, NATIVE_OPS_CACHE_DIR=str(tmp_path / "cache"))
