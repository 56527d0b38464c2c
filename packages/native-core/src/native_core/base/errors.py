"""The ways in which a call is left to the kernel that we replaced."""

from typing import NamedTuple


class Decline(NamedTuple):
    """A plan's answer when the call should run on the previous kernel."""

    reason: str
    #: If positive, every call of the op whose first argument has fewer elements is declined too.
    below: int = 0


class Trivial(str):
    """The reason of a `Decline` whose call combines no elements, and so is batch-invariant."""


class KernelUnavailable(Exception):
    """Raised by `run`, before it writes anything, to send the call to the previous kernel."""


class KernelMissing(KernelUnavailable):
    """It will stay unavailable, so the gate may decline such calls from now on."""


class KernelPending(KernelMissing):
    """It is not to be waited for. That is no fault, so nothing warns. Whoever raises this makes the
    gate forget once the kernel can be had."""
