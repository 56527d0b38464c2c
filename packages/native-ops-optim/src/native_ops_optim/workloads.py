"""The calls that `native-ops bench` times."""

from importlib.resources import files

from native_core.plugin import Workload, load_workloads


def optim() -> list[Workload]:
    return load_workloads((files("native_ops_optim") / "workloads.toml").read_text(), "optim")
