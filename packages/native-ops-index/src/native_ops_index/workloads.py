"""The calls that `native-ops bench` times."""

from importlib.resources import files

from native_core.plugin import Workload, load_workloads


def gather() -> list[Workload]:
    return _load("gather")


def scatter() -> list[Workload]:
    return _load("scatter")


def _load(family: str) -> list[Workload]:
    return load_workloads((files("native_ops_index") / "workloads.toml").read_text(), family)
