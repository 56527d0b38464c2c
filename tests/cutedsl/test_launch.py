"""The public launch helpers, as a third party's kernel would use them."""

import pytest
import torch

cutlass = pytest.importorskip("cutlass")

from cutlass import cute  # noqa: E402

from native_cutedsl.launch import CUstream, compile_kernel, fake_compact, stream  # noqa: E402


@cute.kernel
def scale_rows(x: cute.Tensor, factor: cutlass.Constexpr):
    row, column = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    x[row, column] = x[row, column] * factor


@cute.jit
def scale(x: cute.Tensor, factor: cutlass.Constexpr, on: CUstream):
    scale_rows(x, factor).launch(grid=[x.shape[0], 1, 1], block=[32, 1, 1], stream=on)


def compiled_scale(**options):
    rows = fake_compact(cutlass.Float32, (None, 32), align=16)
    return compile_kernel(scale, rows, 3, stream(), **options)


@pytest.mark.compiles
def test_compiles_for_a_named_arch(cubin_of, tmp_path):
    compiled_scale(arch="sm_80").export_to_c(str(tmp_path / "scale.o"), "scale")
    assert cubin_of(tmp_path / "scale.o").arch == "sm_80"


@pytest.mark.gpu
def test_takes_tensors_and_omits_constexprs():
    kernel = compiled_scale()
    for rows in (1, 7):
        x = torch.randn(rows, 32, device="cuda")
        expected = 3 * x
        kernel(x, stream())
        assert torch.equal(x, expected)
