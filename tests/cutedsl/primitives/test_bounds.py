from functools import partial

import pytest
import torch
from cutlass import Int32, Int64

from native_cutedsl import build
from native_cutedsl.device import describe
from native_cutedsl.launch import compile_for_export, scalar_arguments
from native_cutedsl.primitives import block, bounds
from native_cutedsl.primitives.memory import load_input, store_global, wide
from native_cutedsl.ptx import join

MESSAGE = 'the probe\'s "index" is 100% out of {bounds}'
COUNT = 64  # two indices for each thread of a warp
NUMBERS = {torch.int32: Int32, torch.int64: Int64}


def scatter(dtype, size_type, wrap, source, target, n, k, check=bounds.checked):
    """`target[source[i]] = i + 1`, where `target` has `n` words."""
    positions = [block.thread(), block.thread() + 32]
    words = [load_input(source + wide(dtype.itemsize * i), dtype.itemsize) for i in positions]
    indices = [NUMBERS[dtype](join(*word) if dtype == torch.int64 else word[0]) for word in words]
    places = check(indices, size_type(n), MESSAGE, wrap)
    assert [type(place) for place in places] == [size_type] * 2
    for position, place in zip(positions, places, strict=True):
        store_global(target + 4 * Int64(place), [position + 1])


def unchecked(indices, size, *_):
    return list(map(type(size), indices))


@pytest.fixture
def saved(probe, shim_library, tmp_path):
    """Compiles a body, and gives its library, which is linked with the shim."""

    def save(body, arch):
        kernel, path = probe(body), tmp_path / "kernel.so"
        compiled = compile_for_export(kernel, *scalar_arguments(kernel), arch=arch)
        build.save(compiled, path, build.find_linker(), shim_library)
        assert build.SHIM_NAME.encode() in path.read_bytes()
        return path

    return save


@pytest.mark.compiles
@pytest.mark.parametrize(
    "arch, dtype, size_type, wrap",
    [("sm_80", torch.int32, Int64, False), ("sm_90", torch.int64, Int32, True)],
)
def test_the_assert_is_compiled_in_and_needs_no_stack(
    saved, cubin_of, arch, dtype, size_type, wrap
):
    body = partial(scatter, dtype, size_type, wrap)
    assert "__assertfail" not in cubin_of(saved(partial(body, check=unchecked), arch)).symbols
    cubin = cubin_of(saved(body, arch))
    assert "__assertfail" in cubin.symbols
    assert MESSAGE.encode() + b"\0" in cubin.sections[".nv.global.init"]
    assert cubin.stack == 0 and cubin.registers <= 32  # with which an SM holds all its threads


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("size_type", [Int32, Int64], ids=["size32", "size64"])
@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_good_indices_pass(probe, dtype, size_type, wrap):
    kernel, places = probe(partial(scatter, dtype, size_type, wrap)), torch.randperm(COUNT)
    expected = (places.argsort() + 1).tolist()
    # With wrapping, each place is named once from the start and once from the end.
    for odd in (0, 1) if wrap else (2,):
        indices = (places - COUNT * (places % 2 == odd)).to(dtype)
        out = kernel.run(indices, torch.zeros(COUNT, dtype=torch.int32), COUNT)
        assert out.tolist() == expected


# The target is the middle third of pinned memory, which can still be read after the assert.
ONE_BAD_INDEX = """
import ctypes, os, sys, torch
from native_cutedsl import loader

shim, library, dtype, bad, count = *sys.argv[1:4], *map(int, sys.argv[4:])
ctypes.CDLL(shim)
kernel = loader.load_file(library)
indices = torch.zeros(count, dtype=getattr(torch, dtype))
indices[37] = bad
indices, pinned = indices.cuda(), torch.zeros(3 * count, dtype=torch.int32).pin_memory()
words = (ctypes.c_int32 * (3 * count)).from_address(pinned.data_ptr())
torch.cuda.synchronize()

kernel.function(indices.data_ptr(), pinned.data_ptr() + 4 * count, count, 0, 1, 1, 32, 0, 0)
try:
    torch.cuda.synchronize()
except RuntimeError as error:
    print(error)
print("written:", [i - count for i, word in enumerate(words) if word and i != count], flush=True)
ctypes.CDLL(None).fflush(None)
os._exit(0)  # freeing a tensor would raise the error again
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dtype, size_type, wrap, bad",
    [
        (torch.int32, Int32, False, COUNT),
        (torch.int32, Int64, False, -1),
        (torch.int64, Int64, True, -COUNT - 1),
        (torch.int64, Int32, True, 2**32 + 1),
    ],
    ids=["the size", "negative", "too negative to wrap", "good in its low word"],
)
def test_a_bad_index_is_an_assert_and_writes_nothing(
    saved, shim_library, python, dtype, size_type, wrap, bad
):
    library = saved(partial(scatter, dtype, size_type, wrap), describe(0).arch)
    name = str(dtype).removeprefix("torch.")
    done = python.code(ONE_BAD_INDEX, shim_library, library, name, bad, COUNT, NATIVE_OPS_GATE="0")
    assert "device-side assert triggered" in done.stdout
    assert done.stdout.endswith("written: []\n")
    assert MESSAGE in done.stderr and "[5,0,0]" in done.stderr  # the thread that has position 37
