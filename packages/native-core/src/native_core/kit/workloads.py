"""The calls that an op package wants its speed judged on."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from native_core.base import spelling
from native_core.base.warn import warn_once
from native_core.routing.startup import WORKLOADS

if TYPE_CHECKING:
    import torch

#: `check(call, x, result)` raises AssertionError if `result` is not what `call(x)` should give.
#: It runs with our overrides disabled. `call.keywords` has the other inputs.
Check = Callable[[Callable[["torch.Tensor"], Any], "torch.Tensor", Any], None]

#: `peers(call, x)` gives, by name, other libraries' ways to make the same call.
Peers = Callable[[Callable[["torch.Tensor"], Any], "torch.Tensor"], dict[str, Callable[..., Any]]]


@dataclass(frozen=True)
class Workload:
    """`call` is a Python expression in `x`, such as "torch.topk(x, 50)".

    `setup` is statements that may replace `x` and make other inputs, and is not timed. Both see
    `torch`, `F` and `aten`, and `setup` also `like`, `ids` and `skewed`: see `prepare`. Workloads
    are code, from installed packages or the user. A field that cannot be understood raises
    ValueError.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    call: str
    channels_last: bool = False
    check: Check | None = None
    peers: Peers | None = None
    setup: str = ""
    high: int | None = None
    unread: tuple[str, ...] = ()
    """The inputs that give the call only their shape, and so do not count towards the floor."""
    syncs: bool = False
    """The call waits for the GPU, so no CUDA graph can hold it."""

    def __post_init__(self) -> None:
        for field, read in _READERS.items():
            try:
                object.__setattr__(self, field, read(getattr(self, field)))  # the class is frozen
            except ValueError as error:
                raise ValueError(f"{field}: {error}") from None
        if self.channels_last and len(self.shape) != 4:
            raise ValueError(f"channels_last needs a shape of 4 dims, not {list(self.shape)}")
        if unknown := set(self.unread) - {"x", *self._other_inputs()}:
            raise ValueError(f"unread: the call has no input {unknown.pop()!r}")

    def function(self) -> Callable[..., Any]:
        """`call` as a function of `x`, and of whatever else `setup` makes for it, by keyword."""
        parameters = ", ".join(["x", *self._other_inputs()])
        function: Callable[..., Any] = eval(f"lambda {parameters}: ({self.call}\n)", _modules())
        return function

    def make_input(self, device: torch.device | str, seed: int = 0) -> torch.Tensor:
        """`x`, as `setup` leaves it."""
        return self.prepare(device, seed)[1]

    def prepare(
        self, device: torch.device | str, seed: int = 0
    ) -> tuple[partial[Any], torch.Tensor]:
        """`call` with its other inputs bound, and `x`.

        `x` starts as standard-normal floats, all-true booleans, or integers: uniform from 0 to
        below `high`, or else over their whole range.
        """
        import torch

        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        dtype = getattr(torch, self.dtype)
        x = torch.empty(self.shape, dtype=dtype, device=device, memory_format=layout)
        generator = None if x.is_meta else torch.Generator(device).manual_seed(seed)
        if x.is_meta:  # which has no values, and would take milliseconds to draw them
            pass
        elif self.high is not None:
            x.random_(self.high, generator=generator)
        elif dtype == torch.bool:
            x.fill_(True)
        elif dtype.is_floating_point:
            x.normal_(generator=generator)
        else:
            x.random_(torch.iinfo(dtype).min, None, generator=generator)

        def like(*shape: int) -> torch.Tensor:
            if x.is_meta:
                return x.new_empty(shape)
            return torch.randn(shape, device=device, generator=generator).to(dtype)

        def ids(high: int, *shape: int) -> torch.Tensor:
            return torch.randint(high, shape, device=device, generator=generator)

        def skewed(high: int, *shape: int) -> torch.Tensor:
            """The r-th commonest has a probability of about 1/r, and lies anywhere below `high`."""
            uniform = torch.rand(shape, dtype=torch.float64, device=device, generator=generator)
            ranks = ((high + 1) ** uniform).long().clamp(max=high) - 1
            return torch.randperm(high, device=device, generator=generator)[ranks]

        names: dict[str, Any] = _modules() | {"x": x, "like": like, "ids": ids, "skewed": skewed}
        exec(self.setup, names)
        others = {name: names[name] for name in self._other_inputs()}
        return partial(self.function(), **others), names["x"]

    def _other_inputs(self) -> list[str]:
        def names(code: str, use: type) -> set[str]:
            nodes = ast.walk(ast.parse(code))
            return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, use)}

        return sorted(names(self.setup, ast.Store) & names(self.call, ast.Load) - {"x"})


def _modules() -> dict[str, Any]:
    import torch

    return {"torch": torch, "F": torch.nn.functional, "aten": torch.ops.aten}


def _dtype_name(typed: object) -> str:
    """Torch's own name for it: "torch.half" and "FP16" both give "float16"."""
    import torch

    names = [name for name, value in vars(torch).items() if type(value) is torch.dtype]
    name = str(typed).strip().lower().removeprefix("torch.")
    name = name.replace("fp", "float").replace("bf16", "bfloat16")
    if name not in names:
        hint = spelling.did_you_mean(spelling.nearest(name, names))
        raise ValueError(f"torch has no dtype {typed!r}{hint}")
    return str(getattr(torch, name)).removeprefix("torch.")


def _python(typed: object, mode: str) -> str:
    """The code without its indentation, once it is known to parse."""
    if not isinstance(typed, str):
        raise ValueError(f"expected Python code in a string, not {typed!r}")
    code = textwrap.dedent(typed).strip()
    try:
        ast.parse(code, mode=mode)
    except SyntaxError as error:
        expected = "a Python expression" if mode == "eval" else "Python"
        raise ValueError(f"{typed!r} is not {expected}: {error.msg}") from None
    return code


def _high(typed: object) -> int | None:
    if typed is None:
        return None
    if not (high := spelling.whole_number(typed)):
        raise ValueError(f"expected a whole number above 0, not {typed!r}")
    return high


#: The keys of a workload in a file, each with what turns a typed value into the field's.
_READERS: dict[str, Callable[[object], object]] = {
    "name": lambda typed: str(typed).strip(),
    "shape": spelling.shape,
    "dtype": _dtype_name,
    "call": partial(_python, mode="eval"),
    "channels_last": spelling.flag,
    "setup": partial(_python, mode="exec"),
    "high": _high,
    "unread": lambda typed: tuple(spelling.words(str(typed))),
    "syncs": spelling.flag,
}
_REQUIRED = "name", "shape", "dtype", "call"


def load_workloads(
    toml_text: str, family: str, check: Check | None = None, peers: Peers | None = None
) -> list[Workload]:
    """Read `family = [{name, shape, dtype, call, ...}, ...]` from a TOML document.

    Raises ValueError, which names the workload and the key at fault.
    """
    import tomllib

    families = tomllib.loads(toml_text.removeprefix("\N{BYTE ORDER MARK}"))
    if family not in families:
        found = f"has only {', '.join(families)}" if families else "is empty"
        raise ValueError(f"expected a list of workloads named {family!r}, but the file {found}")
    rows = families[family]
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise ValueError(f"{family!r} is not a list of tables: start each one with [[{family}]]")
    workloads = []
    for number, row in enumerate(rows, 1):
        try:
            _check_keys(row)
            workloads.append(Workload(**row, check=check, peers=peers))
        except ValueError as error:
            raise ValueError(f"{family} workload {row.get('name', number)!r}: {error}") from None
    return workloads


def _check_keys(row: dict[str, Any]) -> None:
    for key in row:
        if key not in _READERS:
            hint = spelling.did_you_mean(spelling.nearest(key.lower(), _READERS))
            raise ValueError(f"there is no key {key!r}{hint}; the keys are {', '.join(_READERS)}")
    if missing := [key for key in _REQUIRED if key not in row]:
        raise ValueError(f"it has no {' and no '.join(missing)}")


def installed_workloads() -> list[tuple[str, Workload]]:
    """Each with the name of its family."""
    found = []
    for entry in sorted(entry_points(group=WORKLOADS), key=lambda e: e.name):
        try:
            found += [(entry.name, workload) for workload in entry.load()()]
        except Exception as error:
            warn_once(f"could not load the {entry.name} workloads: {error!r}")
    return found
