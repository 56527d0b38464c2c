"""NATIVE_OPS_REPORT. A launcher or a data loader has nothing to report, and writes nothing."""

import atexit
import json
import os
from contextlib import ExitStack
from pathlib import Path

from native_core.base.interrupts import reraise_interrupt
from native_core.base.warn import warn_once
from native_core.routing.registry import Registry
from native_core.tools.console import plain_console
from native_core.tools.report import tables
from native_core.tools.report.collect import Report


def write_at_exit(registry: Registry, folder: Path) -> None:
    folder = folder.absolute()  # the program may change its working folder
    folder.mkdir(parents=True, exist_ok=True)
    report, watch = Report(registry), ExitStack()
    watch.enter_context(report.watching())
    os.register_at_fork(after_in_child=report.calls.clear)
    atexit.register(_write, report, folder)
    atexit.register(watch.close)  # which runs first


def _write(report: Report, folder: Path) -> None:
    if not report.has_findings:
        return
    # A rank's children inherit its RANK, and ranks on two machines can have one process number.
    rank = os.environ.get("RANK", "")
    name = f"rank{rank}-pid{os.getpid()}" if rank.isdecimal() else f"pid{os.getpid()}"
    document = report.document()
    try:
        (folder / f"{name}.json").write_text(json.dumps(document, indent=1) + "\n")
        with (folder / f"{name}.txt").open("w", encoding="utf-8") as file:
            tables.show(document, plain_console(file))
    except OSError as error:
        reraise_interrupt(error)
        warn_once(f"could not write the report: {error}")
