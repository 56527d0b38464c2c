"""The `native-ops` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from native_core import activate


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="native-ops", description="Faster kernels for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)

    commands.add_parser("doctor", help="show what is installed and on, and how to fix what is not")

    report = commands.add_parser("report", help="run a script and show what was accelerated")
    report.add_argument("script", type=Path)
    report.add_argument("args", nargs=argparse.REMAINDER, help="passed to the script")

    bench = commands.add_parser("bench", help="check and time workloads beside stock PyTorch")
    bench.add_argument("names", nargs="*", help="families or workloads (default: all)")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    bench.add_argument("--compile", action="store_true", help="also time torch.compile")
    bench.add_argument("--list", action="store_true", help="list the workloads and stop")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.command == "report" and not options.script.is_file():
        parser.error(f"no such script: {options.script}")
    # Markup is off because shapes look like tags. A log file has room for a wide table.
    width = None if sys.stdout.isatty() else 160
    console = Console(width=width, markup=False, emoji=False, highlight=False)

    activate()  # imports torch, which `--help` should not wait for
    from native_core import doctor, report
    from native_core.bench import command as bench

    if options.command == "doctor":
        console.print("\n".join(doctor.examine()), soft_wrap=True)
    elif options.command == "report":
        report.run(console, options.script, options.args)
    else:
        return bench.run(console, options.names, options.json, options.compile, options.list)
    return 0
