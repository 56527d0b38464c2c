"""Where everything starts: torch calls `autoload` as the last step of its own import."""

from __future__ import annotations

from typing import TYPE_CHECKING

from native_core.base.interrupts import reraise_interrupt
from native_core.base.settings import settings
from native_core.base.warn import warn_without_raising
from native_core.routing import startup

if TYPE_CHECKING:
    from native_core.routing.registry import Registry


def autoload() -> None:
    """The `torch.backends` entry point. An exception here would make `import torch` fail."""
    try:
        startup.active_registry()
    except Exception as error:
        reraise_interrupt(error)
        warn_without_raising(f"could not start, so PyTorch runs unchanged: {error!r}")


def _let_saved_programs_load(registry: Registry) -> None:
    if not registry.torch_obstacle:  # they load on any platform
        from native_core.export import opaque_ops

        opaque_ops.install_namespace()


def _report_at_exit(registry: Registry) -> None:
    if settings.report_dir and not registry.obstacle:
        from native_core.tools.report.at_exit import write_at_exit

        try:
            write_at_exit(registry, settings.report_dir)
        except OSError as error:
            reraise_interrupt(error)
            warn_without_raising(f"NATIVE_OPS_REPORT is no folder that can be used: {error}")


startup.before_plugins += [_let_saved_programs_load, _report_at_exit]
