"""What the plan of an op with `long_lists` is given, and what it gives a launch."""

from native_core.plan.lists import Addresses, TensorList

__all__ = ["Addresses", "TensorList"]
