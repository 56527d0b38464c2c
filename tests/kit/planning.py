"""For the op packages' tests of plans, which need no GPU."""

from native_core.kit.common import plans_of
from native_cutedsl.device import H100


def plan_of(call, x, *, device=H100, force=False):
    """The plan, or the decline, of a call that reaches exactly one of our ops."""
    (plan,) = plans_of(call, x, "cutedsl", device, force)
    return plan
