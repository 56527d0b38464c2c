"""The kernel tests run on an AMD GPU if there is one, and otherwise in the emulator."""

from contextlib import ExitStack

import pytest
import torch

from native_core import is_batch_invariant
from native_core.runtime.planner import Planner
from native_ops_topk.check import stable_topk
from native_ops_topk.ops import OPS

native_flydsl = pytest.importorskip("native_flydsl", reason="needs native-flydsl")
BACKEND = native_flydsl.backend.BACKEND

COMPUTE_UNITS = 2  # so that the default plan accepts few rows, which keeps emulation quick


class Amd:
    """Calls the real kit, plan and launch code. There is no fallback to hide behind."""

    def __init__(self, emulator):
        self.emulator = emulator
        self.device = "cpu" if emulator else "cuda"
        self.planners = [
            Planner(OPS[0], symbol, BACKEND, is_batch_invariant) for symbol in OPS[0].symbols
        ]

    def topk(self, kernel, x, k, largest=True, sorted=True, **out):
        planner = self.planners[bool(out)]
        call = planner.plan(x, k, -1, largest, sorted, **out)
        assert getattr(call, "kernel", call) == kernel
        before = self.emulator and len(self.emulator.launches)
        result = planner.run(call, x, k, **out)
        if self.emulator:
            [launch] = self.emulator.launches[before:]
            assert launch.kernel.name == f"topk_{kernel}"
            report = launch.kernel.metadata
            assert report[".vgpr_spill_count"] == report[".sgpr_spill_count"] == 0
        return result

    def check(self, kernel, x, k, largest=True, **options):
        """Compare with a stable sort on the CPU, bit for bit. A view keeps its layout."""
        x = x.to(self.device)
        expected = stable_topk(x.clone(), k, -1, largest)
        result = self.topk(kernel, x, k, largest, **options)
        self.assert_same(result, expected)
        return result

    @staticmethod
    def assert_same(result, expected):
        for got, wanted in zip(reversed(result), reversed(expected), strict=True):
            assert got.dtype == wanted.dtype
            bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[got.itemsize]
            torch.testing.assert_close(got.cpu().view(bits), wanted.view(bits), rtol=0, atol=0)


@pytest.fixture
def arch():
    return "gfx950"


@pytest.fixture
def amd(arch, monkeypatch):
    pytest.importorskip("flydsl", reason="needs FlyDSL")
    torch.manual_seed(0)
    with ExitStack() as stack:
        usable = BACKEND.obstacle() is None
        if usable and native_flydsl.is_supported_arch(0, (arch,)):
            few = BACKEND.describe(0)._replace(compute_units=COMPUTE_UNITS)
            monkeypatch.setattr(BACKEND, "describe", lambda index: few)
            yield Amd(None)
        else:
            testing = pytest.importorskip(
                "native_flydsl.testing", reason=f"needs a {arch} GPU or native-flydsl[testing]"
            )
            emulator = testing.Emulator(arch, compute_units=COMPUTE_UNITS, devices=2)
            yield Amd(stack.enter_context(emulator))
