"""The names that switch a backend, an op or a dispatch key, in the spellings that users know.

A typed name and a known one match if their canonical forms are equal. That of a public function
starts with "torch.", so "torch.norm" names only the function, and "norm" also the family.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from itertools import dropwhile
from typing import Literal

from native_core.base.target import Target

Kind = Literal["backend", "op", "key", "flag"]
Name = tuple[Kind, str]

# What may precede the name of a public function or of an aten op.
_NAMESPACES = {"torch", "aten", "nn", "functional", "f", "tensor", "linalg", "special"}


@cache
def canonical(kind: Kind, typed: str) -> Name:
    """For example, "F.layer_norm" and "nn.LayerNorm" both give "torch.layernorm"."""
    name = typed.lower()
    if kind == "backend":
        name = name.removeprefix("native-")  # the name of its package
    elif kind == "op":
        parts = name.replace("::", ".").replace("-", "_").removeprefix("torch.ops.").split(".")
        rest = list(dropwhile(_NAMESPACES.__contains__, parts[:-1])) + parts[-1:]
        name = "torch." * (len(rest) < len(parts)) + ".".join(map(_joined, rest))
    return kind, name


def _joined(name: str) -> str:
    """Without the underscores between its words. `_softmax` and `add_` keep theirs."""
    inner = name.strip("_")
    return name.replace(inner, inner.replace("_", ""))


class OpNames:
    """The overloads that have been offered to us, each with the aliases from its package."""

    def __init__(self) -> None:
        self._aliases: dict[tuple[str, str], tuple[str, ...]] = {}

    def add(self, lib: str, op: str, aliases: Iterable[str] = ()) -> None:
        self._aliases[lib, op] = *self._aliases.get((lib, op), ()), *aliases

    def of(self, target: Target) -> Mapping[Name, str]:
        """The names that switch one overload, each with the spelling that a message would show."""
        return _names(target.lib, target.op, self._aliases.get((target.lib, target.op), ()))

    def known(self) -> dict[Name, str]:
        """As `of`, for all the overloads together."""
        each = (_names(lib, op, aliases) for (lib, op), aliases in self._aliases.items())
        return {name: shown for names in each for name, shown in names.items()}

    def overloads(self, *names: Name) -> set[tuple[str, str]]:
        """The library and the name of each overload that one of `names` switches."""
        return {
            overload
            for overload, aliases in self._aliases.items()
            if not _names(*overload, aliases).keys().isdisjoint(names)
        }


@cache
def _names(lib: str, op: str, aliases: tuple[str, ...]) -> dict[Name, str]:
    packet, _, overload = op.partition(".")
    own = [packet, f"{packet}.{overload or 'default'}"]
    if packet.endswith("_") and not packet.endswith("__"):  # an in-place form
        own.append(packet[:-1])
    prefix = "torch." if lib == "aten" else f"{lib}::"
    functions = [alias for alias in aliases if "." in alias]
    bare = [function.rpartition(".")[2] for function in functions]
    spellings = *own, *(prefix + name for name in own), *bare, *aliases
    return {canonical("op", spelling): spelling for spelling in spellings}
