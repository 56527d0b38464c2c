"""What a plan is given, and the data that it returns.

    def plan(at: Context, *arguments) -> Plan | Decline

The arguments are the schema's, with defaults filled in and without `out=`. A tensor comes as a
`View`, a dtype as its name and a list as a tuple. A plan is pure: it depends on these alone.
"""

from native_core.base.errors import Decline, Trivial
from native_core.plan.types import (
    ALIGNMENT,
    Allocate,
    Body,
    Context,
    Copy,
    Launch,
    Output,
    Part,
    Plan,
    Reference,
    Scratch,
    View,
    Zero,
    contiguous_strides,
)

__all__ = [
    "ALIGNMENT",
    "Allocate",
    "Body",
    "Context",
    "Copy",
    "Decline",
    "Launch",
    "Output",
    "Part",
    "Plan",
    "Reference",
    "Scratch",
    "Trivial",
    "View",
    "Zero",
    "contiguous_strides",
]
