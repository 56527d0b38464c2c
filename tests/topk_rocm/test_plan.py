import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from native_core.kit.plan import Context, View
from native_core.plugin import Decline
from native_flydsl.device import MI300X, MI355X, Device
from native_ops_topk.rocm.plan import DTYPES, MAX_K, MAX_N, topk
from native_ops_topk.rocm.spec import GROUPS_PER_THREAD


def decide(
    shape, k, dtype="float32", *, strides=None, align=16, device=MI355X, force=False, **arguments
):
    strides = strides or torch.empty(shape, device="meta").stride()
    return topk(Context("topk", device, force), View(shape, strides, dtype, align), k, **arguments)


def kernel(*arguments, **options):
    decision = decide(*arguments, **options)
    return None if isinstance(decision, Decline) else decision.kernel


def published_kernel(k, n):
    if k in (2, 4, 8, 16):
        return "register" if 1024 <= n <= 8192 and n & (n - 1) == 0 else None
    low = 8192 if k <= 256 else 16384 if k <= 383 else 32768
    high = 32768 if k <= 383 else 131072 if k <= 831 else 262144
    return "radix" if 64 <= k <= 1024 and low <= n <= high else None


def test_default_accepts_exactly_the_published_ranges():
    ks = [*range(1, 18), 32, 63, 64, 65, 256, 257, 383, 384, 831, 832, 1024, 1025]
    ns = [2**power + step for power in range(9, 20) for step in (-1, 0, 1)] + [3072]
    cases = [(k, n) for k in ks for n in ns if k <= n]
    assert [kernel((256, n), k) for k, n in cases] == [published_kernel(*case) for case in cases]


@pytest.mark.parametrize(("n", "k", "name"), [(4096, 8, "register"), (32768, 512, "radix")])
@pytest.mark.parametrize(
    ("rows", "options", "word"),
    [
        (255, {}, "rows"),
        (512, {"device": MI300X}, "gfx942"),
        (256, {"dtype": "float16"}, "float16"),
        (256, {"dtype": "bfloat16"}, "bfloat16"),
        (256, {"dtype": "int32"}, "int32"),
        (256, {"largest": False}, "largest"),
        (256, {"sorted": False}, "sorted"),
    ],
)
def test_unproven_calls_run_only_by_force(n, k, name, rows, options, word):
    assert word in decide((rows, n), k, **options).reason
    assert kernel((rows, n), k, force=True, **options) == name


@pytest.mark.parametrize(
    ("shape", "k", "options", "word"),
    [
        ((256, 4096), 8, {"device": Device("gfx1100", 48)}, "gfx1100"),
        ((256, 4096), 8, {"device": Device("gfx90a", 104)}, "gfx90a"),
        ((256, 4096), 8, {"dtype": "int8"}, "int8"),
        ((256, 4096), 8, {"strides": (8192, 2)}, "contiguous"),
        ((4096, 256), 8, {"dim": 0}, "contiguous"),
        ((4096, 256), 8, {"dim": 0, "strides": (1, 4096)}, "contiguous"),
        ((4, 4, 4, 4, 1024), 8, {"strides": (1024, 4096, 2**14, 2**16, 1)}, "leading dims"),
        ((256, 4096), MAX_K + 1, {}, "k is not"),
        ((256, MAX_N + 1), 1024, {}, "n is above"),
        ((2**18, 4096), 8, {}, "4 GiB"),  # 2**32 bytes
        ((2**19 + 1, 4096), 8, {"dtype": "float16"}, "4 GiB"),  # over 2**31 elements
        ((2**19, 1024), 1024, {}, "indices"),  # only the int64 output is too large
        ((2**24, 8), 1, {}, "rows"),  # 2**32 threads
    ],
)
def test_what_the_kernels_cannot_do_declines_even_by_force(shape, k, options, word):
    assert word in decide(shape, k, force=True, **options).reason


def test_largest_inputs_are_accepted():
    assert kernel((2**18 - 1, 4096), 8) == "register"
    assert kernel((2**19 - 1, 1024), 1024, force=True) == "radix"


def test_rows_rank_and_alignment_do_not_specialise():
    for n, k in ((2048, 4), (32768, 100)):
        shapes = (256, n), (257, n), (4, 3, 99, n)
        assert len({decide(s, k, align=a).launches[0].spec for s in shapes for a in (4, 16)}) == 1


def test_longest_leading_dim_is_the_grids_x():
    decision = decide((2, 70000, 3, 1024), 2, strides=(1024, 2048, 2**30, 1))
    assert decision.launches[0].arguments[6:9] == [70000, 3, 2]


@given(st.data(), st.sampled_from(DTYPES))
def test_radix_configuration_fits_the_kernel(data, dtype):
    near_powers = st.builds(
        lambda p, d: min(2**p + d, MAX_N), st.integers(1, 18), st.integers(-1, 9)
    )
    n = data.draw(st.integers(1, MAX_N) | near_powers)
    k = data.draw(st.integers(1, min(n, MAX_K)))
    decision = decide((3, n), k, dtype, force=True)
    if decision.kernel == "radix":
        ((spec, arguments),) = decision.launches
        threads, group_bits = spec.threads, arguments[5]
        group = 16 // getattr(torch, dtype).itemsize << group_bits
        assert threads in (256, 512, 1024) and k <= threads
        assert group_bits <= 4 and n // group <= GROUPS_PER_THREAD * threads


def test_planning_imports_no_dsl():
    code = """if True:
        import sys
        from native_flydsl.device import MI355X
        from native_core.kit.plan import Context, View
        from native_ops_topk.rocm.plan import topk
        plan = topk(Context("topk", MI355X), View((256, 1024), (1024, 1), "float32"), 8)
        print(plan.kernel, "flydsl" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "register False\n"
