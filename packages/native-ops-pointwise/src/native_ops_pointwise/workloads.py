"""The calls that `native-ops bench` times."""

from importlib.resources import files

from native_core.plugin import Workload, load_workloads


def pointwise() -> list[Workload]:
    return _load("pointwise")


def masks() -> list[Workload]:
    return _load("masks")


def _load(family: str) -> list[Workload]:
    return load_workloads((files("native_ops_pointwise") / "workloads.toml").read_text(), family)
