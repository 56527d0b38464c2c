"""Every op package has the files that docs/architecture.md lists, and no others."""

import ast
from collections import Counter
from pathlib import Path

import pytest

PACKAGES = sorted(Path(__file__).parents[2].glob("packages/native-ops-*/src/native_ops_*"))
PACKAGES = [package for package in PACKAGES if package.name.isidentifier()]  # not an .egg-info

FOR_A_VENDOR = {"plan.py", "plan/", "tiling.py", "worth.py", "spec.py", "variants.py", "kernels/"}
REQUIRED = {"ops.py", "check.py", "workloads.py", "workloads.toml", "py.typed"}
VENDORS = {"cuda/", "rocm/"}
EXCEPTIONS = {"native_ops_reductions": {"traits/", "custom.py"}}  # `Trait` and `reduce`

every_package = pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)


def listing(folder):
    """A folder without source is only what an earlier checkout left in `__pycache__`."""
    files = {path.name for path in folder.iterdir() if path.is_file()}
    folders = {f"{path.name}/" for path in folder.iterdir() if any(path.glob("*.py"))}
    return {name for name in files | folders if name != "__init__.py" and name[0] != "."}


def vendor_folders(package):
    """The package itself, if it serves one vendor."""
    return [package / name for name in sorted(VENDORS & listing(package))] or [package]


def test_the_packages_are_found():
    assert len(PACKAGES) >= 6


@every_package
def test_it_has_only_the_shared_files(package):
    found = listing(package)
    assert REQUIRED <= found
    assert found - REQUIRED - FOR_A_VENDOR - VENDORS == EXCEPTIONS.get(package.name, set())
    for folder in vendor_folders(package):
        found = listing(folder)
        assert {"spec.py", "kernels/"} <= found and len({"plan.py", "plan/"} & found) == 1
        assert folder == package or found <= FOR_A_VENDOR


@every_package
def test_no_two_classes_share_a_name(package):
    for folder in vendor_folders(package):
        nodes = (node for file in folder.rglob("*.py") for node in ast.parse(file.read_text()).body)
        names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
        assert [name for name, count in names.items() if count > 1] == []
