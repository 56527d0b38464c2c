"""The calls that we could take, but would not speed up. NATIVE_OPS_FORCE=1 takes them anyway."""

from __future__ import annotations

from native_core.kit.plan import Context, Decline

SMALL = Decline("too small to gain")
AS_QUICK = Decline("aten is as quick in this layout")
ATOMICS = Decline("aten's atomics are quicker, outside deterministic mode")

FEWEST_MOVED = 1 << 16
FEWEST_COUNTED = 1 << 21


def is_slow_in_aten(at: Context, kind: str) -> bool:
    if at.op == "_index_put_impl_" and kind == "sum":
        return True
    return at.deterministic and kind not in ("amax", "amin")


def no_gain_from_move(op, move, spec):
    return None


def no_gain_over_atomics(job):
    return None


def no_gain_for_embedding(job):
    return None


def no_gain_for_bags(x, count, bags):
    return None


def no_gain_from_rotation(op, x, axes, piece_bytes):
    return None
