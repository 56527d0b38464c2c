"""This backend's part of `native-ops doctor`: what is prebuilt, and what would be compiled."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from native_core.routing.startup import active_registry
from native_cutedsl import archives, compiler, shim


def inventory(arches: Collection[str]) -> Iterator[str]:
    """`arches` are those of the GPUs here. With none, every installed architecture counts."""
    covered: dict[str, set[str]] = {arch: set() for arch in arches}
    for path in archives.installed():
        archive, built_for = archives.examine(path), path.parent.name
        served = [arch for arch in arches or [built_for] if archives.serves(path, arch)]
        subject = f"prebuilt {built_for} kernels of {_distribution(path.stem)}"
        if isinstance(archive, str):
            yield f"{subject}: ignored, because {archive}"
            yield "  fix: install every wheel of one release, in one command"
        elif not served:
            yield f"{subject}: ignored, because no GPU here runs them"
        else:
            yield f"{subject}: {len(archive.namelist())}"
            for arch in served:
                covered.setdefault(arch, set()).add(path.stem)

    plans = (op.plan["cutedsl"] for op in active_registry().ops if "cutedsl" in op.plan)
    packages = {plan.partition(":")[0].partition(".")[0] for plan in plans}
    obstacle = compiler.obstacle()
    fate = "stay on PyTorch's kernels" if obstacle else "are compiled at their first use"
    for arch, have in (covered or {"any GPU": set()}).items():
        if rest := sorted(map(_distribution, packages - have)):
            yield f"not prebuilt for {arch}, so their ops {fate}: {', '.join(rest)}"
    if any(covered.values()):
        yield f"calls whose kernels are left out of the prebuilt set {fate}"
    if obstacle:
        yield f"compiler: none, because {obstacle.why}. To add it: {obstacle.fix}"
    elif not shim.find():
        yield "kernels launch through CuTeDSL's runtime, since no C compiler could build the shim"


def _distribution(package: str) -> str:
    return package.replace("_", "-")
