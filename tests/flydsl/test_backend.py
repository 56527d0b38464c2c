import importlib.util
import logging
import subprocess
import sys
from importlib import metadata

import pytest
import torch

import native_flydsl
from native_core.plugin import installed_backends, settings
from native_flydsl import backend, version_is_ok

REFUSED = "0.2.4 0.4.0 0.4.2 0.6.0 1.3.0 0.30.0 0.3.0rc1 0.3.1.dev4 0.5.0a1 0.5.1.dev0+g1".split()


@pytest.fixture
def install(monkeypatch):
    """`install(version)` describes a ROCm torch with that FlyDSL. None has no metadata."""

    def forget():
        version_is_ok.cache_clear()
        backend.find_obstacle.cache_clear()

    def describe(version):
        def look_up(name):
            if version is None:
                raise metadata.PackageNotFoundError(name)
            return version

        monkeypatch.setattr(metadata, "version", look_up)
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: object())
        monkeypatch.setattr(torch.version, "hip", "7.0")
        monkeypatch.setattr(settings, "skip_version_check", False)
        forget()

    yield describe
    forget()


@pytest.mark.parametrize("version", "0.3 0.3.0 0.3.4.1 0.3.0.post1 0.3.2+rocm7 0.5.0 0.5.9".split())
def test_stable_releases_are_used(install, version):
    install(version)
    assert version_is_ok() and backend.BACKEND.obstacle() is None


@pytest.mark.parametrize("version", [*REFUSED, None, "nightly"])
def test_other_versions_are_refused_by_name(install, caplog, version):
    install(version)
    named = version if version in REFUSED else "unknown"
    with caplog.at_level(logging.INFO, "native_flydsl"):
        assert not version_is_ok()
    assert f"version {named} " in caplog.text
    assert named in backend.BACKEND.obstacle().why


@pytest.mark.parametrize("version", ["0.4.2", "0.3.0rc1", None])
def test_version_check_can_be_skipped(install, monkeypatch, version):
    install(version)
    monkeypatch.setattr(settings, "skip_version_check", True)
    assert version_is_ok() and backend.BACKEND.obstacle() is None


def test_missing_flydsl_comes_with_its_fix(install, monkeypatch):
    install(None)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(settings, "skip_version_check", True)
    obstacle = backend.BACKEND.obstacle()
    assert "not installed" in obstacle.why and obstacle.fix.startswith('pip install "flydsl')


def test_a_python_without_a_wheel_is_not_told_to_install_one(install, monkeypatch):
    install(None)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(sys, "version_info", (3, 15, 0))
    fix = backend.BACKEND.obstacle().fix
    assert "no wheel for Python 3.15" in fix and "pip" not in fix


def test_other_builds_of_torch_are_refused(install, monkeypatch):
    install("0.5.0")
    monkeypatch.setattr(torch.version, "hip", None)
    assert "ROCm" in backend.BACKEND.obstacle().why
    assert backend.BACKEND.devices() == []


def test_requirement_matches_the_gate():
    from packaging.requirements import Requirement

    required = map(Requirement, metadata.requires("native-flydsl"))
    assert next(r for r in required if r.name == "flydsl").specifier == backend.SUPPORTED


def test_core_finds_the_backend():
    assert installed_backends()["flydsl"] is backend.BACKEND


def test_public_names():
    queries = {"resolve_rocm_arch", "is_supported_arch", "version_is_ok"}
    assert set(native_flydsl.__all__) == queries | {"fits_int32_buffer_span"}
    assert all(callable(getattr(native_flydsl, name).cache_clear) for name in queries)


def test_importing_loads_neither_torch_nor_the_dsl():
    code = (
        "import sys, native_flydsl.backend, native_flydsl.cache, native_ops_topk.rocm.plan;"
        "print({'torch', 'flydsl', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
