"""`native-ops warm`: compile ahead of time, so that no later call has to."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from rich import progress
from rich.console import Console

from native_core.base.settings import settings
from native_core.gate import build
from native_core.routing.startup import active_registry
from native_core.runtime.backend import Backend
from native_core.runtime.kernels import brief

Program = Callable[[], None]


def run(
    console: Console, arch: str | None, program: Program | None, everything: bool = False
) -> int:
    """Build the gate and each usable backend's kernels. The status is 1 if kernels are missing.

    If `program` fails, what it had used by then is compiled, and its exception is raised.
    """
    registry = active_registry()
    backends = [backend for name, backend in registry.backends.items() if registry.can_run(name)]
    failures = [] if backends else ["no backend can run here; `native-ops doctor` says why"]
    raised: list[BaseException] = []
    registry.gateless.is_managed = True

    def track(items: Iterable[Any], total: int) -> Iterable[Any]:
        return progress.track(items, f"Compiling {total} kernels", total, console=console)

    def warm(backend: Backend, program: Program | None) -> None:
        try:
            if everything:
                backend.warm_all(arch, track)
            else:
                backend.warm(arch, program, track)
            console.print(f"{backend.name}: the kernels are in {settings.cache_dir}")
        except (ValueError, OSError) as error:
            failures.append(f"{backend.name}: {error}")
        except Exception as error:
            failures.append(f"{backend.name}: {brief(error)}")

    def watch(watchers: Sequence[Backend], program: Program) -> None:
        """Run it once, inside the `warm` of each backend, so that all see the same run."""
        if not watchers:
            try:
                return program()
            except (Exception, SystemExit) as error:  # which is no backend's to report
                return raised.append(error)
        rest = cache(partial(watch, watchers[1:], program))
        warm(watchers[0], rest)
        if watchers[1:]:
            rest()  # in case this backend refused

    # A server's image may well set NATIVE_OPS_COMPILE=never before it runs this command.
    policy, settings.compile = settings.compile, "allow"
    try:
        with ThreadPoolExecutor(1) as side:
            gate = side.submit(build.build, registry.ops) if settings.gate else None
            if program and backends:
                registry.take_every_op()
                # Some ops run only with the gate, so the program waits for it.
                if gate and registry.lacks_gate and not gate.exception():
                    registry.adopt_gate()
                watch(backends, program)
            else:
                for backend in backends:
                    warm(backend, None)
            if gate:
                problem = gate.exception()
                console.print(f"C++ gate: {problem}" if problem else "C++ gate: built")
    finally:
        settings.compile = policy
    for failure in failures:
        console.print(failure)
    if raised:
        raise raised[0]
    return int(bool(failures))
