import functools
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from native_core.plugin import installed_backends, settings, torch_platform

hypothesis_settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
hypothesis_settings.load_profile("seeded")

# Importing both CuTeDSL and FlyDSL aborts the process. Where both are installed, the AMD tests run
# only when they are named on the command line.
collect_ignore = ["flydsl", "topk_rocm"] if find_spec("cutlass") and find_spec("flydsl") else []


def pytest_report_header():
    return [f"tests/{name} runs only when named, without the rest" for name in collect_ignore]


@functools.cache
def missing_for_gpu_tests():
    if torch_platform() != "cuda" or not torch.cuda.is_available():
        return "needs an NVIDIA GPU"
    backend = installed_backends().get("cutedsl")
    if backend is None:
        return "needs native-cutedsl"
    if obstacle := backend.obstacle():
        return f"needs a usable CuTeDSL: {obstacle.why}"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (missing := missing_for_gpu_tests()):
        pytest.skip(missing)


@pytest.fixture
def force(monkeypatch):
    """Ignore the speed gates, as NATIVE_OPS_FORCE=1 does."""
    monkeypatch.setattr(settings, "force", True)
