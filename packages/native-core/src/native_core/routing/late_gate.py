"""Building the gate in the background, and handing it to the program that is running."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from subprocess import Popen

from native_core.base import disk
from native_core.base.interrupts import reraise_interrupt
from native_core.base.warn import warn_without_raising
from native_core.gate import build, files
from native_core.plan.op import Op
from native_core.routing import lull

#: `Registry.adopt_gate`.
Adopt = Callable[[Callable[[], bool]], bool]


def start(ops: Iterable[Op], adopt: Adopt) -> bool:
    """Whether a build has begun. If it fails, `doctor` and the next process say so."""
    path = files.library_path()
    builder = build.start_in_background(ops)

    def try_to_adopt() -> bool:
        try:
            return adopt(lull.is_now)
        except Exception as error:  # which would surface on some line of the user's program
            reraise_interrupt(error)
            warn_without_raising(f"the new C++ gate is left for the next run: {error!r}")
            return True

    def watch(builder: Popen[bytes]) -> None:
        builder.wait()
        if disk.is_sound(path):
            lull.wait_to_run(try_to_adopt)

    if builder:
        name = f"{lull.OWN_THREAD}gate"
        threading.Thread(target=watch, args=[builder], name=name, daemon=True).start()
    return builder is not None
