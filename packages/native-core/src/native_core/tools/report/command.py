"""`native-ops report`: run a program, then show where its GPU time went, and what we saved."""

import json
from pathlib import Path

from rich.console import Console

from native_core.base.interrupts import reraise_interrupt
from native_core.routing.startup import active_registry
from native_core.tools.report import tables
from native_core.tools.report.collect import Report
from native_core.tools.user_program import UserProgram


def run(console: Console, program: UserProgram, json_path: Path | None = None) -> None:
    registry = active_registry()
    registry.take_every_op()
    report = Report(registry)
    if json_path:
        json_path = json_path.absolute()  # the program may change its working folder
        try:
            json_path.open("a").close()  # to fail now, and not after the run
        except OSError as error:
            reraise_interrupt(error)
            raise SystemExit(f"cannot write the report: {error}") from None
    try:
        with report.watching():
            program()
    finally:
        document = report.document()
        tables.show(document, console)
        if json_path:
            json_path.write_text(json.dumps(document, indent=1) + "\n")
