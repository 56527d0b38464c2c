"""The calls that `native-ops bench` times."""

from importlib.resources import files

from native_core.plugin import Workload, load_workloads


def scan() -> list[Workload]:
    return load_workloads((files("native_ops_scan") / "workloads.toml").read_text(), "scan")
