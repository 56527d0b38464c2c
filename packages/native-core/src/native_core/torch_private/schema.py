"""An operator's schema: its parameters, which of them it writes, and what it returns."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import torch

_PLAIN = frozenset({int, bool, float, type(None)})


class Parameter(NamedTuple):
    name: str
    default: Any
    is_keyword: bool
    is_tensor: bool
    """Or an optional one, or a list."""
    may_vary: bool
    """A `SymInt`, which is torch's mark of what changes with the shape, a `float` or a `Scalar`. Or
    an optional one, or a list. One recording of the gate serves all its values."""
    is_written: bool
    is_out: bool


class Schema(NamedTuple):
    text: str
    parameters: tuple[Parameter, ...]
    returns: tuple[int | None, ...]
    """For each result, the parameter that it is, or None for a new one."""
    is_functional: bool
    """It neither writes to an argument nor returns a view of one."""
    returns_tensors: bool
    """Each result is one tensor, and not a view: a new one, or an argument that was written.
    With `has_long_lists`, it may also be a list of new ones."""
    has_long_lists: bool
    returns_list: bool

    def slots(self, given: Iterable[Any]) -> list[torch.Tensor]:
        """The call's tensors, in which a long list's first one stands for it."""
        if self.has_long_lists:
            given = (value[:1] if type(value) is list else value for value in given)
        return tensors_among(given)

    def long_lists(self, given: Iterable[Any]) -> dict[int, list[torch.Tensor]]:
        """Those that are not empty, each by the slot that stands for it."""
        if not self.has_long_lists:
            return {}
        holders = [value for value in given if self.slots([value])]
        return {slot: value for slot, value in enumerate(holders) if type(value) is list}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """A value for each parameter. The dispatcher drops trailing defaults."""
        rest = self.parameters[len(args) :]
        return [*args, *[kwargs.get(parameter.name, parameter.default) for parameter in rest]]


@cache
def schema_of(qualified: str, long_lists: bool = False) -> Schema:
    """Of an overload such as "aten::topk.values"."""
    name, _, overload = qualified.partition(".")
    schema: Any = torch._C._get_schema(name, overload)
    aliases = [a.alias_info and a.alias_info.before_set for a in schema.arguments]
    returns_list = [str(result.type) for result in schema.returns] == ["List[Tensor]"]
    return Schema(
        str(schema),
        tuple(map(_parameter, schema.arguments)),
        tuple(_position(result, aliases) for result in schema.returns),
        all(alias is None for alias in aliases),
        all(map(_is_own_tensor, schema.returns)) or (long_lists and returns_list),
        long_lists,
        returns_list,
    )


def tensors_among(values: Iterable[Any]) -> list[torch.Tensor]:
    """A call's tensors in order, with those in lists. A tensor's place in this is its *slot*."""
    found = []
    for value in values:  # every call in Python comes here, and `isinstance` is slow on a Tensor
        if type(value) is list:
            found += tensors_among(value)
        elif type(value) not in _PLAIN and isinstance(value, torch.Tensor):
            found.append(value)
    return found


def _parameter(argument: Any) -> Parameter:
    element = argument.real_type
    while element.kind() in ("OptionalType", "ListType"):
        element = element.getElementType()
    return Parameter(
        argument.name,
        argument.default_value,
        argument.kwarg_only,
        element.kind() == "TensorType",
        element.kind() in ("SymIntType", "FloatType", "NumberType"),
        argument.is_write,
        argument.is_out,
    )


def _is_own_tensor(result: Any) -> bool:
    return str(result.type) == "Tensor" and (not result.alias_info or result.alias_info.is_write)


def _position(result: Any, aliases: list[set[str] | None]) -> int | None:
    names = result.alias_info and result.alias_info.before_set
    return aliases.index(names) if names and names in aliases else None
