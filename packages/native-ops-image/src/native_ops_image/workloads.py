"""The calls that `native-ops bench` times."""

from importlib.resources import files

from native_core.plugin import Workload, load_workloads


def image() -> list[Workload]:
    return load_workloads((files("native_ops_image") / "workloads.toml").read_text(), "image")
