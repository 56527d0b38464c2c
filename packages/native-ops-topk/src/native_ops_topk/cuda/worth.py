"""The calls that we could take, but would not speed up. NATIVE_OPS_FORCE=1 takes them anyway."""

from __future__ import annotations

from native_core.kit.plan import Decline
from native_ops_topk.cuda.tiling import sectors
from native_ops_topk.plan import Problem


def no_gain_on_int64(problem: Problem) -> Decline | None:
    """We sort whole rows. aten is slow on short rows, and at sorting many results."""
    n, rows, is_contiguous = problem.n, problem.rows, problem.stride == 1
    if 48 < n <= 128 and (problem.k == 1 or not problem.sorted):  # aten needs only one launch
        gains = n <= 80 and rows >= 512
    elif n <= 80 or (problem.sorted and n > 96 and (3 if is_contiguous else 2) * problem.k >= n):
        gains = True
    elif n <= 128:  # we compare all pairs, which costs more than aten once the GPU is full
        gains = rows <= 1024 or n <= 96
    elif n <= 4096:  # a block or less for each row, so it takes many rows to fill the GPU
        many = rows >= (1024 if n >= 512 else 4096)
        gains = many or (problem.sorted and n >= 200 and (n <= 512 or rows >= 128))
    else:  # aten's launches are most of its time, until our eight passes outgrow them
        gains = is_contiguous and n >= 16384 and rows * n <= (1 << 20 if rows == 1 else 1 << 18)
    return None if gains else Decline("aten selects so few int64s faster than we sort them all")


def no_gain_on_radix(problem: Problem) -> Decline | None:
    """The radix kernel reads one row at a time, so a strided row wastes most of each sector."""
    if problem.stride != 1 and problem.rows > 1 and sectors(problem) >= 0.5:
        return Decline("aten is as fast for so large a k along so strided a dim")
    return None


def no_gain_on_unsorted_bytes(problem: Problem) -> Decline | None:
    """For a k so large that we leave it unsorted. Bytes have many ties, which cost us a sweep."""
    if problem.itemsize == 1 and problem.rows >= 256 and problem.rows * problem.n >= 1 << 22:
        return Decline("aten is as fast for so large a part of many rows of bytes")
    return None
