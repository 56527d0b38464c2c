"""The calls that an op package wants its speed judged on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

#: `check(call, x, result)` raises AssertionError if `result` is not what `call(x)` should give.
#: It runs with our overrides disabled.
Check = Callable[[Callable[["torch.Tensor"], Any], "torch.Tensor", Any], None]

#: `peers(call, x)` gives, by name, other libraries' ways to make the same call.
Peers = Callable[[Callable[["torch.Tensor"], Any], "torch.Tensor"], dict[str, Callable[..., Any]]]


@dataclass(frozen=True)
class Workload:
    """`call` is a Python expression in `torch` and `x`, such as "torch.topk(x, 50)"."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    call: str
    channels_last: bool = False
    check: Check | None = None
    peers: Peers | None = None

    def function(self) -> Callable[[torch.Tensor], Any]:
        """`call` as a function of `x`. Workloads are code, from installed packages or the user."""
        import torch

        function: Callable[[torch.Tensor], Any] = eval(f"lambda x: {self.call}", {"torch": torch})
        return function

    def make_input(self, device: torch.device | str, seed: int = 0) -> torch.Tensor:
        """Standard-normal floats, integers over their whole range, or all-true booleans."""
        import torch

        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        dtype = getattr(torch, self.dtype)
        x = torch.empty(self.shape, dtype=dtype, device=device, memory_format=layout)
        generator = torch.Generator(device).manual_seed(seed)
        if dtype == torch.bool:
            return x.fill_(True)
        if dtype.is_floating_point:
            return x.normal_(generator=generator)
        return x.random_(torch.iinfo(dtype).min, None, generator=generator)


def load_workloads(
    toml_text: str, family: str, check: Check | None = None, peers: Peers | None = None
) -> list[Workload]:
    """Read `family = [{name, shape, dtype, call, channels_last}, ...]` from a TOML document."""
    import tomllib

    rows = tomllib.loads(toml_text)[family]
    return [
        Workload(**{**row, "shape": tuple(row["shape"])}, check=check, peers=peers) for row in rows
    ]
