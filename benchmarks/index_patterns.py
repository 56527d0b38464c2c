"""Time gathers and scattered sums on uniform, power-law, sorted and all-equal indices.

python benchmarks/index_patterns.py

The exit status is 1 unless each call that we take has times within 1.5 times of each other, or is
ahead of aten on every pattern.
"""

from __future__ import annotations

from native_core.kit.replaying import in_python
from native_core.plugin import Workload
from native_core.tools.bench.baseline import bypassed
from native_core.tools.bench.timing import device_time_us
from native_cutedsl.cache import precompile_calls

PATTERNS = {
    "uniform": "ids(len(x), {})",
    "power law": "skewed(len(x), {})",
    "sorted": "ids(len(x), {}).sort().values",
    "all equal": "ids(1, {})",
}
# A table's shape and dtype, and the number of indices.
TABLES = [
    ((200_000, 200), "float32", 1_000_000),
    ((200_000, 75), "float32", 1_000_000),
    ((10_000, 768), "bfloat16", 100_000),
]
CALLS = [
    "x.index_select(0, i)",
    "x.index_add_(0, i, v)",
    "x.scatter_reduce_(0, i[:, None].expand_as(v), v, 'amax')",
]


def times_us(case: Workload) -> tuple[float, float]:
    """Ours, and aten's."""
    call, x = case.prepare("cuda")
    with precompile_calls():
        call(x)
    in_python(lambda: call(x))  # which fails unless we take it
    ours = device_time_us(call, x)
    with bypassed():
        return ours, device_time_us(call, x)


def main() -> None:
    print(f"Ours / aten's, in µs: {', '.join(PATTERNS)}")
    passes = True
    for shape, dtype, count in TABLES:
        for call in CALLS:
            values = f"v = like({count}, {shape[1]})"
            setups = (f"i = {pattern.format(count)}; {values}" for pattern in PATTERNS.values())
            pairs = [times_us(Workload("", shape, dtype, call, setup=setup)) for setup in setups]
            spread = max(ours for ours, _ in pairs) / min(ours for ours, _ in pairs)
            passes &= spread <= 1.5 or all(ours < aten for ours, aten in pairs)
            cells = (f"{ours:6.0f} /{aten:6.0f}" for ours, aten in pairs)
            print(*cells, f"  spread {spread:.2f}  {dtype}{list(shape)} {call}", flush=True)
    if not passes:
        raise SystemExit("a call's time depends too much on its indices")


if __name__ == "__main__":
    main()
