"""Element types, by torch's names. Plans and kernels use these names and never a `torch.dtype`."""

ITEMSIZE = {
    "bool": 1,
    "uint8": 1,
    "int8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
}
FLOATS = ("float16", "bfloat16", "float32", "float64")


def type_name(dtype: object) -> str:
    """The name of a `torch.dtype`."""
    return str(dtype).removeprefix("torch.")


def widened(dtype: str) -> str:
    """The type in which a kernel holds an element in a register."""
    return ("float" if dtype in FLOATS else "int") + ("64" if ITEMSIZE[dtype] == 8 else "32")
