"""`native-ops warm`: compile ahead of time, so that no later call has to."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rich import progress
from rich.console import Console

from native_core.activation import active_registry
from native_core.gate import build
from native_core.settings import settings


def run(console: Console, arch: str | None, program: Callable[[], None] | None) -> int:
    """Build the gate and each usable backend's kernels. The status is 1 if kernels are missing."""
    registry = active_registry()
    backends = [backend for name, backend in registry.backends.items() if registry.can_run(name)]
    failures = [] if backends else ["no backend can run here; `native-ops doctor` says why"]

    def track(items: Iterable[Any], total: int) -> Iterable[Any]:
        return progress.track(items, f"Compiling {total} kernels", total, console=console)

    with ThreadPoolExecutor(1) as side:
        gate = side.submit(build.build) if settings.gate else None
        for backend in backends:
            try:
                backend.warm(arch, program, track)
                console.print(f"{backend.name}: the kernels are in {settings.cache_dir}")
            except (ValueError, OSError) as error:
                failures.append(f"{backend.name}: {error}")
        if gate:
            problem = gate.exception()
            console.print(f"C++ gate: {problem}" if problem else "C++ gate: built")
    for failure in failures:
        console.print(failure)
    return int(bool(failures))
