"""Rules about the source as a whole, read from its syntax."""

import ast
import builtins
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from native_core.torch_private import probe

pytestmark = pytest.mark.any_torch

ROOT = Path(__file__).parents[2]
MODULES = {
    ".".join(file.relative_to(src).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        file.read_text()
    )
    for src in [*ROOT.glob("packages/*/src"), *ROOT.glob("examples/*/src")]
    for file in src.rglob("*.py")
}


def run_time_nodes(node):
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from run_time_nodes(child)


def imports(tree):
    """The dotted names that it imports, inside functions too."""
    for node in run_time_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def our_imports(tree):
    names = (name if name in MODULES else name.rpartition(".")[0] for name in imports(tree))
    return {name for name in names if name in MODULES}


def test_no_import_cycle():
    graph = {name: our_imports(tree) for name, tree in MODULES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES) > 100


# Core's folders and top modules, in the order of docs/architecture.md.
LAYERS = (
    *("base", "torch_private", "plan", "gate", "runtime", "routing"),
    *("controls", "observe", "export", "compile", "kit", "plugin", "tools"),
    *("activation", "__main__"),
)


def test_a_layer_of_core_imports_only_those_before_it():
    """Also inside functions, and for type checking alone."""

    def layer(name):
        return LAYERS.index(name.split(".")[1])

    for name, tree in MODULES.items():
        if name.startswith("native_core."):
            statements = (n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom))
            used = {module for statement in statements for module in our_imports(statement)}
            assert "native_core" not in used, name
            assert not [module for module in used if layer(module) > layer(name)], name


def test_imports_point_from_op_to_backend_to_core():
    def rank(package):
        return 2 if package.startswith("native_ops_") else int(package != "native_core")

    for name, tree in MODULES.items():
        own = name.partition(".")[0]
        others = {imported.partition(".")[0] for imported in our_imports(tree)} - {own}
        assert all(rank(other) < rank(own) for other in others), name


def private_torch_names(tree):
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    inner = {node.value for node in attributes}
    spelt = [ast.unparse(node) for node in attributes if node not in inner]
    texts = [n.value for n in ast.walk(tree) if isinstance(n, ast.Constant)]
    return {
        name
        for name in [*imports(tree), *spelt, *texts]
        if re.fullmatch(r"torch(\.\w+)*\._[a-zA-Z][\w.]*|.*\._(schema|overloadname)", str(name))
        and "._native_ops" not in name
    }


def test_private_torch_names_have_one_home_and_are_probed():
    needed = tuple(probe.NEEDED + probe.NEEDED_ON_GPUS)
    optional = [f"native_core.torch_private.{name}" for name in ("inductor", "native", "testing")]
    for name, tree in MODULES.items():
        found = private_torch_names(tree)
        if not name.startswith("native_core.torch_private"):
            assert not found, name
        elif name not in optional:
            assert not [private for private in found if not private.startswith(needed)], name
    assert probe.missing_name() is None


def catches_a_builtin_exception(handler):
    names = {node.id for node in ast.walk(handler.type) if isinstance(node, ast.Name)}
    return any(hasattr(builtins, name) for name in names)


def test_no_except_clause_can_swallow_a_signal_handlers_exception():
    # These are tools, or run in another process or thread than the user's program.
    apart = {"conformance", "testing", "workloads", "worker"}
    watches_programs = "native_core.tools.report."
    for name, tree in MODULES.items():
        is_command = name.startswith("native_core.tools") and not name.startswith(watches_programs)
        if (
            is_command
            or apart.intersection(name.split("."))
            or name == "native_core.base.interrupts"
        ):
            continue
        assert "suppress(" not in ast.unparse(tree), f"{name} needs suppress_faults"
        for block in (node for node in ast.walk(tree) if isinstance(node, ast.Try)):
            # Python runs a handler only around a call or a loop.
            if any(isinstance(node, ast.Call) for line in block.body for node in ast.walk(line)):
                for handler in filter(catches_a_builtin_exception, block.handlers):
                    first, last = ast.unparse(handler.body[0]), ast.unparse(handler.body[-1])
                    assert first == "reraise_interrupt(error)" or last == "raise", (name, first)
