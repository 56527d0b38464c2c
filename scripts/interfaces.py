"""What a package offers to its siblings, and which of it they use, read from the source."""

import ast
from collections.abc import Iterator, Mapping
from typing import NamedTuple

#: The text of each module, by its dotted name.
Modules = Mapping[str, str]


class Offer(NamedTuple):
    """One thing that a caller may rely on. What a package only gains takes no offer away."""

    #: The top-level name that it is about.
    name: str
    #: The module that has that name. Empty for a detail, which holds wherever the name moves to.
    module: str = ""
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.module}.{self.name}" if self.module else self.name + self.detail


def lost(user: Modules, before: Modules, after: Modules) -> list[str]:
    """What `user` may need of a package that was there `before`, and is not there `after`."""
    nodes = [node for text in user.values() for node in ast.walk(ast.parse(text))]
    imported = {name for node in nodes for name in _imported(node)}
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    mentioned = attributes | {name.rpartition(".")[2] for name in imported}

    def is_needed(offer: Offer) -> bool:
        if not offer.module:
            return offer.name in mentioned
        return str(offer) in imported or (offer.module in imported and offer.name in attributes)

    gone = [str(offer) for offer in _offers(before) - _offers(after) if is_needed(offer)]
    return sorted({*gone, *imported & before.keys() - after.keys()})


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def _offers(modules: Modules) -> set[Offer]:
    offers = set()
    for module, text in modules.items():
        for name, node in _bindings(ast.parse(text).body):
            offers.add(Offer(name, module))
            offers.update(Offer(name, detail=detail) for detail in _details(node))
    return offers


def _bindings(body: list[ast.stmt]) -> Iterator[tuple[str, ast.stmt]]:
    """The public names that these statements define or import."""
    for node in body:
        names: list[str] = []
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names = [node.name]
        elif isinstance(node, ast.ImportFrom):
            names = [alias.asname or alias.name for alias in node.names]
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            parts = (part for part in ast.walk(node) if isinstance(part, ast.Name))
            names = [part.id for part in parts if isinstance(part.ctx, ast.Store)]
        elif isinstance(node, ast.If):
            yield from _bindings(node.body + node.orelse)
        yield from ((name, node) for name in names if name[0] != "_" or name.endswith("__"))


def _details(node: ast.stmt) -> Iterator[str]:
    """How a function may be called, or what a class holds."""
    if isinstance(node, ast.FunctionDef):
        given = node.args
        ordered = [parameter.arg for parameter in given.posonlyargs + given.args]
        required = ordered[: len(ordered) - len(given.defaults)]
        for parameter, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
            yield f"({parameter.arg}=)"
            required += [] if default else [parameter.arg]
        yield from _call(ordered, required)
    elif isinstance(node, ast.ClassDef):
        members = list(_bindings(node.body))
        for name, member in members:
            yield from (f".{name}{detail}" for detail in ("", *_details(member)))
        fields = {name: m.value for name, m in members if isinstance(m, ast.AnnAssign)}
        yield from _call(list(fields), [name for name in fields if fields[name] is None])


def _call(ordered: list[str], required: list[str]) -> Iterator[str]:
    yield from (f"({name} at position {place})" for place, name in enumerate(ordered))
    yield f"({', '.join(required)})"
