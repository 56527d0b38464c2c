import pytest

from native_core.base import warn
from native_core.plugin import settings

pytest.importorskip("native_flydsl", reason="needs native-flydsl")


@pytest.fixture
def testing():
    return pytest.importorskip("native_flydsl.testing", reason="needs native-flydsl[testing]")


@pytest.fixture(scope="session")
def flydsl_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("flydsl")


@pytest.fixture
def gpu(testing, flydsl_cache, tmp_path, monkeypatch):
    """Two emulated gfx950 devices, and an empty kernel cache on disk."""
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", str(flydsl_cache))
    monkeypatch.setattr(settings, "cache_dir", tmp_path / "cache")
    monkeypatch.setattr(warn, "_issued", {})
    with testing.Emulator("gfx950", devices=2) as emulator:
        yield emulator
