"""What the emulator raises, from the call that launched the kernel."""


class Fault(Exception):
    """The kernel would misbehave on hardware, or cannot be emulated."""


class OutOfBounds(Fault):
    """An access outside the elements of the launch's tensors, or outside the block's LDS."""


class LdsRace(Fault):
    """Two waves use a byte of LDS with no barrier between, and one of them writes it."""


class UninitialisedLds(Fault):
    """A read of LDS that the block has not written."""


class Unsupported(Fault):
    """An opcode, modifier or kernel feature that the emulator does not know. It never guesses."""
