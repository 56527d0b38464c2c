"""The `native-ops` command."""

import argparse
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from native_core.base import spelling
from native_core.routing.startup import activate
from native_core.tools.console import plain_console
from native_core.tools.user_program import UserProgram


def _shape(text: str) -> tuple[int, ...]:
    try:
        return spelling.shape(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 32,128256") from None


def _add_program(command: argparse.ArgumentParser, help: str) -> None:
    command.add_argument(
        "-m", action="store_true", dest="is_module", help="run a module, as `python -m` does"
    )
    # As one argument, since a `--` between two would be dropped.
    command.add_argument("program", nargs=argparse.REMAINDER, metavar="script args...", help=help)


def _program(parser: argparse.ArgumentParser, options: argparse.Namespace) -> UserProgram | None:
    words = getattr(options, "program", [])
    words = words[1:] if words[:1] == ["--"] else words
    kind = "module" if getattr(options, "is_module", False) else "script"
    if not words:
        if options.command == "report" or kind == "module":
            parser.error(f"name the {kind} to run")
        return None
    program = UserProgram(words[0], words[1:], kind == "module")
    if not program.exists():
        parser.error(f"no such {kind}: {program.name}")
    return program


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="native-ops", description="Faster kernels for PyTorch.")
    version = f"native-core {metadata.version('native-core')} (`doctor` lists the other packages)"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True)

    commands.add_parser("doctor", help="show what is installed and on, and how to fix what is not")

    report = commands.add_parser(
        "report",
        help="run a script, rank its GPU time by op, and show what was saved",
        usage="%(prog)s [-h] [--json FILE] [-m] script [args...]",
    )
    report.add_argument("--json", type=Path, metavar="FILE", help="also write the report here")
    _add_program(report, "what to run")

    warm = commands.add_parser(
        "warm",
        help="compile the C++ gate and kernels ahead of time",
        usage="%(prog)s [-h] [--arch ARCH] [--all] [[-m] script [args...]]",
    )
    warm.add_argument("--arch", help="such as sm_90; needs no GPU (default: the GPUs at hand)")
    warm.add_argument(
        "--all", action="store_true", help="every kernel that prebuilt wheels hold: thousands"
    )
    _add_program(warm, "compile what it uses, not the common set")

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
    program = _program(parser, options)
    if options.command == "warm" and program and options.arch:
        parser.error("a script runs on the GPU at hand, so --arch cannot go with it")
    if options.command == "warm" and program and options.all:
        parser.error("a script says which kernels to compile, so --all cannot go with it")
    if options.command == "bench" and (options.call is None) != (options.shape is None):
        parser.error("--call and --shape go together")
    console = plain_console()

    activate()  # imports torch, which `--help` should not wait for
    from native_core.tools import doctor, warm
    from native_core.tools.report import command as report

    if options.command == "doctor":
        console.print("\n".join(doctor.examine()), soft_wrap=True)
    elif options.command == "report" and program:
        report.run(console, program, options.json)
    elif options.command == "warm":
        return warm.run(console, options.arch, program, options.all)
    else:
        from native_core.tools.bench import command as bench

        call = options.call
        own = (
            bench.own_workload(call, options.shape, options.dtype, options.setup) if call else None
        )
        return bench.run(
            console, options.names, options.json, options.compile, options.list, options.chart, own
        )
    return 0
