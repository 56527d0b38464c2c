"""The reductions that `native-ops bench` times."""

from importlib.resources import files

from native_core.plugin import Workload, load_workloads
from native_ops_reductions.check import check_call


def workloads() -> list[Workload]:
    text = files("native_ops_reductions").joinpath("workloads.toml").read_text()
    return load_workloads(text, "reductions", check_call)
