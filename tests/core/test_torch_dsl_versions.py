"""Torch uses its own CuTeDSL and FlyDSL kernels only with the versions that it lists."""

import sys
import types
from importlib import import_module
from importlib.util import find_spec

import pytest
from packaging.version import Version

from native_core.plugin import Backend
from native_core.tools import doctor
from native_core.torch_private import native

BACKENDS = {"cutedsl": "native_cutedsl.backend", "flydsl": "native_flydsl.backend"}


def cutedsl(*versions):
    return {"_CUTEDSL_REQUIRED_VERSIONS": set(map(Version, versions))}


TORCH_2_14 = cutedsl("4.4.1", "4.4.2", "4.5.2")
TORCH_2_16 = cutedsl("4.6.2", "4.7.1", "4.8.0", "4.8.1")
FLYDSL_0_3 = {"_FLYDSL_SUPPORTED_RELEASES": ((0, 3),)}


@pytest.fixture
def complaint(registry, monkeypatch):
    """What doctor says of torch's kernels, given our DSL's version and torch's module for it."""

    def ask(dsl, version, names):
        backend = type(pytest.importorskip(BACKENDS[dsl]).BACKEND)()
        backend.platform, backend.version = None, lambda: Version(version)
        backend.obstacle, backend.devices = Backend().obstacle, list
        registry.backends[dsl] = backend
        module = names if names is None else types.SimpleNamespace(**names)
        monkeypatch.setitem(sys.modules, f"torch._native.{dsl}_utils", module)
        lines = [line.strip() for line in doctor.examine()]
        assert f"{dsl} {version}: on" in lines and not any("raised" in line for line in lines)
        starts = (i for i, line in enumerate(lines) if line.startswith("torch's own"))
        return next((lines[i : i + 2] for i in starts), None)

    return ask


def test_the_fix_is_the_newest_version_that_suits_both(complaint):
    assert complaint("cutedsl", "4.9.0", TORCH_2_16) == [
        "torch's own cutedsl kernels: off, because this torch accepts only "
        "4.6.2, 4.7.1, 4.8.0, 4.8.1",
        'fix: pip install "nvidia-cutlass-dsl[cu13]==4.8.1"',
    ]
    _, fix = complaint("cutedsl", "4.9.0", cutedsl("4.8.0", "4.10.0"))
    assert fix.endswith('==4.8.0"')


@pytest.mark.parametrize("version", ["0.5.0", "0.3.1rc1"])
def test_torch_may_name_a_series(complaint, version):
    why, fix = complaint("flydsl", version, FLYDSL_0_3)
    assert why.endswith("only 0.3.*") and fix == 'fix: pip install "flydsl==0.3.*"'


def test_no_version_may_suit_both(complaint):
    why, fix = complaint("cutedsl", "4.8.1", TORCH_2_14)
    assert why.endswith("4.4.1, 4.4.2, 4.5.2") and "no version suits both" in fix


@pytest.mark.parametrize(
    "dsl, version, names",
    [
        ("cutedsl", "4.8.1", TORCH_2_16),
        ("flydsl", "0.3.4.1", FLYDSL_0_3),
        ("cutedsl", "4.9.0", TORCH_2_16 | {"check_native_version_skip": lambda: True}),
        ("cutedsl", "4.9.0", TORCH_2_16 | {"check_native_jit_disabled": lambda: True}),
        ("cutedsl", "4.9.0", None),
        ("cutedsl", "4.9.0", {}),
        *(
            ("cutedsl", "4.9.0", {"_CUTEDSL_REQUIRED_VERSIONS": shape})
            for shape in (None, 4, "48", [">=4.6"], [object()], {"min": "4.6"}, Version("4.6"))
        ),
    ],
)
def test_nothing_is_said_if_the_version_is_no_cause_or_the_list_is_unknown(
    complaint, dsl, version, names
):
    assert complaint(dsl, version, names) is None


@pytest.mark.skipif(not find_spec("torch._native"), reason="needs torch 2.13 or later")
@pytest.mark.parametrize("dsl", BACKENDS)
def test_we_read_the_real_list_as_torch_does(monkeypatch, dsl):
    if not find_spec(name := f"torch._native.{dsl}_utils"):
        pytest.skip(f"this torch has no {dsl} kernels")
    theirs, accepted = import_module(name), native.accepted_versions(dsl)

    def torch_accepts(version):
        found = True, theirs.Version(version)  # torch has a copy of `packaging`
        monkeypatch.setattr(theirs, "_check_runtime_available", lambda: found)
        return theirs._version_is_ok.__wrapped__()

    assert accepted and all(torch_accepts(version.replace("*", "7")) for version in accepted)
    assert not torch_accepts("99.0")
