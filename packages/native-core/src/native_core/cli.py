"""The `native-ops` command."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rich.console import Console

from native_core import activate


def _shape(text: str) -> tuple[int, ...]:
    sizes = text.replace("x", ",").split(",")
    if not all(size.strip().isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 32,128256")
    return tuple(map(int, sizes))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="native-ops", description="Faster kernels for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)

    commands.add_parser("doctor", help="show what is installed and on, and how to fix what is not")

    report = commands.add_parser("report", help="run a script and show what was accelerated")
    report.add_argument("script", type=Path)
    report.add_argument("args", nargs=argparse.REMAINDER, help="passed to the script")

    warm = commands.add_parser("warm", help="compile the C++ gate and kernels ahead of time")
    warm.add_argument("--arch", help="such as sm_90; needs no GPU (default: the GPUs at hand)")
    warm.add_argument(
        "--all", action="store_true", help="every kernel that floats can need: many thousands"
    )
    warm.add_argument(
        "script", type=Path, nargs="?", help="compile what it uses, not the common set"
    )
    warm.add_argument("args", nargs=argparse.REMAINDER, help="passed to the script")

    bench = commands.add_parser("bench", help="check and time workloads beside stock PyTorch")
    bench.add_argument("names", nargs="*", help="families or workloads (default: all)")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    bench.add_argument("--compile", action="store_true", help="also time torch.compile")
    bench.add_argument("--chart", type=Path, metavar="FILE", help="draw the results (.svg or .png)")
    bench.add_argument("--call", help="time this expression in x instead, such as 'x.topk(50)'")
    bench.add_argument("--shape", type=_shape, help="of x, for --call, such as 32,128256")
    bench.add_argument("--dtype", default="float32", help="of x, for --call (default: float32)")
    bench.add_argument("--setup", default="", help="makes other inputs, as in 'w = like(4096)'")
    bench.add_argument("--list", action="store_true", help="list the workloads and stop")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    script = getattr(options, "script", None)
    if script and not script.is_file():
        parser.error(f"no such script: {script}")
    if options.command == "warm" and script and options.arch:
        parser.error("a script runs on the GPU at hand, so --arch cannot go with it")
    if options.command == "warm" and script and options.all:
        parser.error("a script says which kernels to compile, so --all cannot go with it")
    if options.command == "bench" and (options.call is None) != (options.shape is None):
        parser.error("--call and --shape go together")
    # Markup is off because shapes look like tags. A log file has room for a wide table.
    width = None if sys.stdout.isatty() else 160
    console = Console(width=width, markup=False, emoji=False, highlight=False)

    activate()  # imports torch, which `--help` should not wait for
    from native_core.commands import doctor, report, warm

    if options.command == "doctor":
        console.print("\n".join(doctor.examine()), soft_wrap=True)
    elif options.command == "report":
        report.run(console, options.script, options.args)
    elif options.command == "warm":
        program = partial(report.run_script, script, options.args) if script else None
        return warm.run(console, options.arch, program, options.all)
    else:
        from native_core.commands.bench import command as bench

        call = options.call
        own = (
            bench.own_workload(call, options.shape, options.dtype, options.setup) if call else None
        )
        return bench.run(
            console, options.names, options.json, options.compile, options.list, options.chart, own
        )
    return 0
