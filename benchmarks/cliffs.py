"""Look for cliffs: seeded random calls that take longer than aten's, or more memory.

python benchmarks/cliffs.py [FAMILY...] [--calls 200] [--seed 0] [--json FILE] [--cudnn-benchmark]

The exit status is 1 unless every family passes.
"""

from __future__ import annotations

import argparse
import json
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import torch
from random_calls import FAMILIES
from random_images import has_atens_bits
from random_shapes import workload
from turns import Turns

import native_core
from native_core.kit.common import aten_calls, plans_of, specs_of
from native_core.plugin import Workload
from native_core.tools.bench.baseline import bypassed
from native_core.tools.bench.floor import bytes_in
from native_core.torch_private.calls import AtenCall
from native_core.torch_private.schema import schema_of
from native_cutedsl.cache import precompile, precompile_calls
from native_cutedsl.device import describe

HOT_SHARE = 0.25
# A call may take 5% longer than aten's, and so many microseconds more...
SLACK_US = 0.3
# ...or so many, where we take it for the sake of its bits and not of its speed.
OBLIGED_SLACK_US = 1.0
# It may allocate 5% more than aten's, and so many bytes: what the allocator rounds up to 20 MiB. If
# it takes more, it must still run with no more memory free than aten needs.
SLACK_BYTES = 10 << 20
# A call that comes near a limit is timed again, by turns with aten, up to so many times in all.
MOST_ROUNDS = 15
# aten counts as slow from so many times the floor: 1.25 times the family's target.
SLOW_FROM = {"scan": 1.5, "batchnorm": 2.0, "gather": 1.7, "scatter": 2.9, "image": 1.9}
SLOW_FROM |= {"masks": 1.45, "optim": 1.45, "loss": 3.0, "convolution": 2.5}

# Every run has these too, each of a kind that random calls seldom reach.
_LAYER = "w = like(768); g = like(*x.shape); _, *s = aten.native_layer_norm(x, [768], w, w, 1e-5)"
_GROUP = (
    "w = like(1024); g = like(*x.shape); n = 2048, 1024, 1, 32; "
    "_, *s = aten.native_group_norm(x, w, w, *n, 1e-5)"
)
RARE = {
    "softmax": [
        workload((8388616, 2), "", "bfloat16", "x.softmax(1)"),
        workload(
            (87184, 17),
            "x = x[:, :16]; y = x.softmax(1)",
            "bfloat16",
            "aten._softmax_backward_data(x, y, 1, x.dtype)",
        ),
    ],
    "norm": [
        workload(
            (2048, 1024),
            _GROUP,
            "float32",
            "aten.native_group_norm_backward(g, x, *s, w, *n, [True] * 3)",
        ),
        workload(
            (16, 96, 768),
            _LAYER,
            "float32",
            "aten.native_layer_norm_backward(g, x, [768], *s, w, w, [True] * 3)",
        ),
    ],
    "scan": [
        workload((10, 419424), "", "bfloat16", "x.cumsum(0)"),
        *(
            workload(stored, "x = x.expand(3, 8193, 64)", "float32", f"x.cumsum({dim})")
            for stored in ((1, 8193, 64), (3, 1, 64), (3, 8193, 1))
            for dim in range(3)
        ),
    ],
    "sort": [workload((4, 2056368), "", "int64", "x.sort()")],
    "pointwise": [workload((1 << 20, 20), "", "float32", "torch.cat(x.tensor_split(5, 1), 1)")],
}


class Cost(NamedTuple):
    device_us: float
    eager_us: float
    peak_bytes: float


class Timing(NamedTuple):
    name: str
    kernel: str | None
    ours: Cost
    aten: Cost
    floor_us: float
    slack_us: float
    fits: bool = True

    @property
    def shares(self) -> list[float]:
        """Each of our costs, over what it may be."""
        slacks = self.slack_us, self.slack_us, SLACK_BYTES
        triples = zip(self.ours, self.aten, slacks, strict=True)
        return [ours / (1.05 * aten + slack) for ours, aten, slack in triples]


def slack_us(family: str, call: Callable[[torch.Tensor], Any], x: torch.Tensor) -> float:
    """Softmax, the norms and the loss must not depend on the batch, nor a tensor's norm on its
    list. Some calls of four other families are taken for their bits too."""
    calls = aten_calls(call, x) if family in ("scan", "batchnorm", "image", "convolution") else []
    is_obliged = family in ("softmax", "norm", "loss", "optim") or any(
        map(is_taken_for_its_bits, calls)
    )
    return OBLIGED_SLACK_US if is_obliged else SLACK_US


def is_taken_for_its_bits(call: AtenCall) -> bool:
    """aten's scan of one row is not repeatable. An instance norm must not depend on the batch, nor
    may a batch norm in eval. There, `native_batch_norm` gives the same bits in our hands as in
    aten's, so we may decline it. So we may an image's copies and maxima, but not its sums. Nor
    may the batch decide who makes a convolution's result, or its gradient for the input."""
    name = call.op.overloadpacket.__name__
    if "convolution" in name:
        return name != "convolution_backward" or call.args[-1][0]
    if any(word in name for word in ("upsample", "pool", "pad", "grid")):
        return not has_atens_bits(name)
    if name == "cumsum":
        return call.args[0].dim() == 1 and call.args[0].is_floating_point()
    if not name.startswith(("native_batch_norm", "cudnn_batch_norm")):
        return False
    names = (parameter.name for parameter in schema_of(call.op.name()).parameters)
    given = dict(zip(names, call.args, strict=True))
    if given.get("training", given.get("train", True)):
        x = given["input"]
        return len(x) == 1 and x.stride(1) != 1
    return name == "cudnn_batch_norm" or given.get("output_mask", [False])[0]


def compile_for(cases: Sequence[Workload]) -> None:
    """First what their plans name, since aten takes seconds on some. Then the copies they make."""
    device, specs = describe(torch.cuda.current_device()), set()

    def run(case: Workload, where: str) -> None:
        call, x = case.prepare(where)
        call(x)

    for case in cases:
        with suppress(NotImplementedError):  # `SyncBatchNorm`'s ops have no meta kernels
            nothing = torch.empty(0, device="meta")
            plans = plans_of(lambda _, c=case: run(c, "meta"), nothing, "cutedsl", device)
            specs.update(*map(specs_of, plans))
    precompile(specs, device.arch)
    with precompile_calls():
        for case in cases:
            run(case, "cuda")


def fits_in(nbytes: float, call: Callable[[], object]) -> bool:
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 1.05 * nbytes + 4 * SLACK_BYTES
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        call()
    except torch.OutOfMemoryError:
        return False
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    return True


def measure(family: str, case: Workload, hot: bool) -> Timing:
    call, x = case.prepare("cuda")
    with native_core.disabled():  # so that the screen forgets the last case, which this may follow
        turns, results, slack = Turns(call, x, hot), [], slack_us(family, call, x)
    records = native_core.explain(lambda: results.append(call(x)))
    kernel = next((record.kernel for record in records if record.kernel), None)
    moved = min(x.nbytes, x.untyped_storage().nbytes()) + bytes_in((call.keywords, results.pop()))
    times: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    peaks: dict[bool, int] = {}

    def take_turn(ours: bool) -> None:
        with bypassed(sham=ours):
            times[ours].append(turns.times_us())
            peaks[ours] = turns.peak_bytes

    def timing() -> Timing:
        """The host's speed drifts, so our time is aten's plus the median difference in a round."""
        aten = [median(column) for column in zip(*times[False], strict=True)]
        pairs = list(zip(times[bool(kernel)], times[False], strict=True))
        ours = [aten[k] + median(a[k] - b[k] for a, b in pairs) for k in range(2)]
        costs = Cost(*ours, peaks[bool(kernel)]), Cost(*aten, peaks[False])
        name = case.name + " (hot)" * hot
        return Timing(name, kernel, *costs, 2 + moved / 3.2e6, slack)

    for number in range(MOST_ROUNDS):
        for ours in [number % 2 == 1, number % 2 == 0] if kernel else [False]:
            take_turn(ours)
        if not kernel or max(timing().shares[:2]) < (0.8 if number < 4 else 0.97):
            break
    if (found := timing()).shares[2] > 1:
        return found._replace(fits=fits_in(found.aten.peak_bytes, partial(call, x)))
    return found


def passes(family: str, timings: Sequence[Timing]) -> bool:
    """It prints the calls that come nearest to a limit, and the family's figures."""
    accepted = sorted((t for t in timings if t.kernel), key=lambda t: max(t.shares), reverse=True)
    slower = [t for t in accepted if max(t.shares[:2]) > 1]
    larger = [t for t in accepted if t.shares[2] > 1]
    unfit = sum(not t.fits for t in accepted)
    bar = SLOW_FROM.get(family, 1.25)
    worthwhile = [t for t in timings if t.aten.device_us > max(20, bar * t.floor_us)]
    taken = sum(bool(t.kernel) for t in worthwhile)
    gains = [t.aten.device_us / t.ours.device_us for t in accepted]

    print(f"{family}: ours / aten's, in device µs, eager µs and MiB")
    for t in accepted[: max(len({*slower, *larger}), 3)]:
        columns = zip(t.ours, t.aten, (1, 1, 1 << 20), strict=True)
        print(*(f"{a / unit:7.1f} /{b / unit:7.1f}" for a, b, unit in columns), t.kernel, t.name)
    print(
        f"  {len(accepted)} of {len(timings)} calls accepted, and {taken} of the {len(worthwhile)} "
        f"on which aten takes over 20 µs and {bar} times the floor\n"
        f"  speed-up {geometric_mean(gains):.2f} in geometric mean, and at least {min(gains):.2f}; "
        f"{len(slower)} too slow; {len(larger)} with a higher peak, of which {unfit} did not fit",
        flush=True,
    )
    return not slower and not unfit and taken >= 0.9 * len(worthwhile)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), metavar="FAMILY")
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--cudnn-benchmark", action="store_true")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = options.cudnn_benchmark
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"{unknown.pop()} is not one of {', '.join(FAMILIES)}")

    rngs = {family: random.Random(f"{family} {options.seed}") for family in options.families}
    cases = {f: [FAMILIES[f](rng) for _ in range(options.calls)] for f, rng in rngs.items()}
    for family, own in cases.items():
        own += RARE.get(family, [])
    compile_for([case for own in cases.values() for case in own])
    saved: dict[str, list[Any]] = {}
    failed = []
    for family, rng in rngs.items():
        timings = []
        for case in cases[family]:
            try:
                timings.append(measure(family, case, rng.random() < HOT_SHARE))
            except torch.AcceleratorError as error:
                if "invalid" not in str(error):  # as aten's norms are on some very uneven shapes
                    raise
                print(f"a launch was refused: {case.name}")
        if not passes(family, timings):
            failed.append(family)
        saved[family] = [timing._asdict() for timing in timings]
        if options.json:
            options.json.write_text(json.dumps(saved, indent=1))
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
