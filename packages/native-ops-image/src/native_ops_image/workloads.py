"""The calls that `native-ops bench` times."""

from importlib.resources import files

from native_core.plugin import Workload, load_workloads


def _load(family: str) -> list[Workload]:
    return load_workloads((files("native_ops_image") / "workloads.toml").read_text(), family)


def image() -> list[Workload]:
    return _load("image")


def convolution() -> list[Workload]:
    return _load("convolution")
