"""Element types, by torch's names."""

from native_core.base.dtypes import FLOATS, ITEMSIZE, type_name, widened

__all__ = ["FLOATS", "ITEMSIZE", "type_name", "widened"]
