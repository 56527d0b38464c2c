"""The calls that an op package wants its speed judged on."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from native_core.activation import WORKLOADS
from native_core.warn import warn_once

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
    `torch`, `F` and `aten`, and `setup` also `like(*shape)`: a standard-normal tensor of x's dtype.
    Workloads are code, from installed packages or the user.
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

    def function(self) -> Callable[..., Any]:
        """`call` as a function of `x`, and of whatever else `setup` makes for it, by keyword."""
        parameters = ", ".join(["x", *self._other_inputs()])
        function: Callable[..., Any] = eval(f"lambda {parameters}: {self.call}", _modules())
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
        if self.high is not None:
            x.random_(self.high, generator=generator)
        elif dtype == torch.bool:
            x.fill_(True)
        elif dtype.is_floating_point:
            x.normal_(generator=generator)
        else:
            x.random_(torch.iinfo(dtype).min, None, generator=generator)

        def like(*shape: int) -> torch.Tensor:
            return torch.randn(shape, device=device, generator=generator).to(dtype)

        names: dict[str, Any] = _modules() | {"x": x, "like": like}
        exec(self.setup, names)
        others = {name: names[name] for name in self._other_inputs()}
        return partial(self.function(), **others), names["x"]

    def _other_inputs(self) -> list[str]:
        def names(code: str, use: type) -> set[str]:
            nodes = ast.walk(ast.parse(code.strip()))
            return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, use)}

        return sorted(names(self.setup, ast.Store) & names(self.call, ast.Load) - {"x"})


def _modules() -> dict[str, Any]:
    import torch

    return {"torch": torch, "F": torch.nn.functional, "aten": torch.ops.aten}


def load_workloads(
    toml_text: str, family: str, check: Check | None = None, peers: Peers | None = None
) -> list[Workload]:
    """Read `family = [{name, shape, dtype, call, ...}, ...]` from a TOML document."""
    import tomllib

    rows = tomllib.loads(toml_text)[family]
    return [
        Workload(**{**row, "shape": tuple(row["shape"])}, check=check, peers=peers) for row in rows
    ]


def installed_workloads() -> list[tuple[str, Workload]]:
    """Each with the name of its family."""
    found = []
    for entry in sorted(entry_points(group=WORKLOADS), key=lambda e: e.name):
        try:
            found += [(entry.name, workload) for workload in entry.load()()]
        except Exception as error:
            warn_once(f"could not load the {entry.name} workloads: {error!r}")
    return found
