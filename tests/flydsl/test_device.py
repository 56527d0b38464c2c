"""A wrong architecture is silent on hardware, so each rule of its resolution has a test."""

from types import SimpleNamespace

import pytest
import torch

from native_core.plugin import Decline
from native_flydsl import fits_int32_buffer_span, is_supported_arch, resolve_rocm_arch
from native_flydsl.device import Device, describe

OVERRIDES = ("FLYDSL_GPU_ARCH", "HSA_OVERRIDE_GFX_VERSION")


def forget():
    for query in (resolve_rocm_arch, is_supported_arch, describe):
        query.cache_clear()


@pytest.fixture
def gpus(monkeypatch):
    """The list that torch's device query answers from."""
    names = "gfx950:sramecc+:xnack-", "gfx1100"
    devices = [SimpleNamespace(gcnArchName=name, multi_processor_count=7) for name in names]
    monkeypatch.setattr(torch.cuda, "get_device_properties", devices.__getitem__)
    for name in OVERRIDES:
        monkeypatch.delenv(name, raising=False)
    forget()
    yield devices
    forget()


def test_each_device_has_its_own_name_without_features(gpus):
    assert [resolve_rocm_arch(0), resolve_rocm_arch(1)] == ["gfx950", "gfx1100"]
    assert describe(0) == Device("gfx950", 7)


def test_flydsl_override_comes_before_the_hsa_override(gpus, monkeypatch):
    monkeypatch.setenv("FLYDSL_GPU_ARCH", "gfx942")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "9.0.10")
    assert resolve_rocm_arch(0) == "gfx942"


@pytest.mark.parametrize("variable", OVERRIDES)
@pytest.mark.parametrize(
    ("text", "arch"),
    [
        ("gfx942", "gfx942"),
        ("gfx90a:sramecc+:xnack-", "gfx90a"),
        ("GFX1201", "gfx1201"),
        ("9.4.2", "gfx942"),
        ("9.0.10", "gfx90a"),
        ("9.0.12", "gfx90c"),
        ("10.3.0", "gfx1030"),
    ],
)
def test_override_beats_the_device(gpus, monkeypatch, variable, text, arch):
    monkeypatch.setenv(variable, text)
    assert resolve_rocm_arch(0) == arch


@pytest.mark.parametrize("variable", OVERRIDES)
@pytest.mark.parametrize(
    "text", ["", "gfx", "gfx000", "sm_90", "9.4", "9.4.2.1", "9.0.x", "a.b.1", "9.0.16", "9.0.-1"]
)
def test_unusable_override_falls_through(gpus, monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    assert resolve_rocm_arch(0) == "gfx950"


def test_unusable_flydsl_override_leaves_the_hsa_override(gpus, monkeypatch):
    monkeypatch.setenv("FLYDSL_GPU_ARCH", "native")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "9.4.2")
    assert resolve_rocm_arch(0) == "gfx942"


@pytest.mark.parametrize("fields", [{}, *({"gcnArchName": n} for n in (None, "", "NVIDIA H100"))])
def test_device_without_a_gfx_name_is_unknown(gpus, fields):
    gpus[0] = SimpleNamespace(multi_processor_count=7, **fields)
    assert resolve_rocm_arch(0) is None
    assert not is_supported_arch(0, ("gfx950", None))
    assert isinstance(describe(0), Decline)


@pytest.mark.parametrize("error", [AssertionError, RuntimeError, ValueError])
def test_failing_query_is_unknown(gpus, monkeypatch, error):
    def fail(index):
        raise error("no GPU")

    monkeypatch.setattr(torch.cuda, "get_device_properties", fail)
    assert resolve_rocm_arch(0) is None


def test_override_does_not_conjure_a_device(gpus, monkeypatch):
    monkeypatch.setenv("FLYDSL_GPU_ARCH", "gfx950")
    assert isinstance(describe(5), Decline)


def test_answer_is_kept_until_cleared(gpus, monkeypatch):
    assert is_supported_arch(0, ("gfx950",)) and not is_supported_arch(1, ("gfx950",))
    monkeypatch.setenv("FLYDSL_GPU_ARCH", "gfx942")
    assert resolve_rocm_arch(0) == "gfx950"
    forget()
    assert resolve_rocm_arch(0) == "gfx942" and not is_supported_arch(0, ("gfx950",))


@pytest.mark.parametrize(
    ("rows", "n", "itemsize", "fits"),
    [
        (1, 2**30 - 1, 4, True),
        (1, 2**30, 4, False),
        (65535, 65537, 1, True),  # 2**32 - 1 bytes
        (65536, 65536, 1, False),
        (2**31 - 1, 1, 2, True),
        (2**31, 1, 1, False),
        (1, 2**31 - 1, 2, True),
        (1, 2**31, 1, False),
        (0, 8, 4, False),
        (8, 0, 4, False),
    ],
)
def test_buffer_span(rows, n, itemsize, fits):
    assert fits_int32_buffer_span(rows, n, itemsize) is fits
