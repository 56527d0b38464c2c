"""The pyproject.toml files agree with each other, with the source and with the manual."""

import ast
import pkgutil
import re
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[2]
FILES = {
    file.parent.name: tomllib.loads(file.read_text())
    for file in sorted(ROOT.glob("packages/*/pyproject.toml"))
}
# Where the distribution's name is not the module's.
DISTRIBUTIONS = {
    "cuda": "cuda-bindings",
    "cutlass": "nvidia-cutlass-dsl",
    "elftools": "pyelftools",
    "tvm_ffi": "apache-tvm-ffi",
}
every_package = pytest.mark.parametrize("package", FILES)
every_package_with_code = pytest.mark.parametrize("package", sorted(FILES.keys() - {"native-ops"}))


def source(package):
    return ROOT / "packages" / package / "src" / package.replace("-", "_")


def requirements(package):
    project = FILES[package]["project"]
    groups = project["dependencies"], *project.get("optional-dependencies", {}).values()
    return [Requirement(line) for group in groups for line in group]


def imported(package):
    modules = set()
    for file in source(package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    tops = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    return {DISTRIBUTIONS.get(top, top.replace("_", "-")) for top in tops} - {package}


@every_package_with_code
def test_it_requires_exactly_what_it_imports(package):
    found_without_import = {"native-flydsl": {"ziglang"}, "native-cutedsl": {"apache-tvm-ffi"}}
    # An op package's kernels are imported only to be compiled, and the backend brings the compiler.
    optional = {"nvidia-cutlass-dsl"} if package.startswith("native-ops-") else set()
    expected = imported(package) - optional | found_without_import.get(package, set())
    assert {r.name for r in requirements(package)} == expected


@every_package
def test_siblings_are_required_by_a_range_that_admits_them(package):
    siblings = [r for r in requirements(package) if r.name in FILES]
    for sibling in siblings:
        assert {bound.operator for bound in sibling.specifier} == {">=", "<"}
        assert sibling.specifier.contains(FILES[sibling.name]["project"]["version"], True)
    sources = FILES[package].get("tool", {}).get("uv", {}).get("sources", {})
    assert sources == {r.name: {"path": f"../{r.name}"} for r in siblings}


@pytest.mark.parametrize("extra, backend", [("cuda", "cutedsl"), ("rocm", "flydsl")])
def test_a_vendors_extra_has_its_backend_and_every_op_package_that_runs_on_it(extra, backend):
    expected = {f"native-{backend}"}
    for package in FILES:
        if package.startswith("native-ops-"):
            table = pytest.importorskip(f"{source(package).name}.ops").OPS
            expected |= {package for op in table if backend in op.plan}
    listed = FILES["native-ops"]["project"]["optional-dependencies"][extra]
    assert {Requirement(line).name for line in listed} == expected


@every_package
def test_nothing_is_pinned(package):
    operators = {bound.operator for r in requirements(package) for bound in r.specifier}
    assert operators <= {">=", "<", "!="}


@every_package
def test_the_metadata_is_complete(package):
    project, core = FILES[package]["project"], FILES["native-core"]["project"]
    assert project["name"] == package and project["description"] and project["keywords"]
    assert project["requires-python"] == core["requires-python"]
    has_code, typed = package != "native-ops", "Typing :: Typed"
    assert {c for c in core["classifiers"] if "GPU" not in c} - {typed} <= set(
        project["classifiers"]
    )
    assert (source(package) / "py.typed").is_file() == (typed in project["classifiers"]) == has_code
    readme = ROOT / "packages" / package / project["readme"]
    assert readme.read_text().startswith(f"# {package}\n")


@every_package_with_code
def test_entry_points_name_something(package):
    project = FILES[package]["project"]
    for group in (project.get("scripts", {}), *project["entry-points"].values()):
        for target in group.values():
            pytest.importorskip(source(package).name)
            assert pkgutil.resolve_name(target)


@pytest.mark.parametrize(
    "package, compiler",
    [
        ("native-cutedsl", "nvidia-cutlass-dsl"),
        ("native-cutedsl", "apache-tvm-ffi"),
        ("native-flydsl", "flydsl"),
    ],
)
def test_installer_backend_and_manual_agree_on_a_compilers_range(package, compiler):
    module = "native_cutedsl.versions" if package == "native-cutedsl" else "native_flydsl.backend"
    gate = pytest.importorskip(module).SUPPORTED
    supported = gate if isinstance(gate, str) else gate[compiler]
    (declared,) = (r.specifier for r in requirements(package) if r.name == compiler)
    assert declared == SpecifierSet(supported)
    assert f"| `{supported}` |" in (ROOT / "docs" / "install.md").read_text()


def test_cutedsl_is_required_only_where_it_has_a_wheel_that_we_can_use():
    major, minor = pytest.importorskip("native_cutedsl.versions").NEWEST_PYTHON

    def required(minor, platform):
        where = {"python_version": f"{major}.{minor}", "sys_platform": platform}
        listed = requirements("native-cutedsl")
        return {r.name for r in listed if not r.marker or r.marker.evaluate(where)}

    compiler = {"nvidia-cutlass-dsl", "apache-tvm-ffi", "cuda-bindings"}
    assert compiler <= required(minor, "linux")
    assert not compiler & (required(minor + 1, "linux") | required(minor, "win32"))
    assert f"Python 3.11 to {major}.{minor}" in (ROOT / "docs" / "install.md").read_text()


def test_the_range_run_starts_at_the_lower_bounds():
    bounds = {
        r.name: bound.version
        for r in requirements("native-cutedsl")
        for bound in r.specifier
        if bound.operator == ">="
    }
    run = tomllib.loads((ROOT / "hatch.toml").read_text())["envs"]["cutedsl-range"]
    pins = [Requirement(e["value"]) for e in run["overrides"]["matrix"]["at"]["dependencies"]]
    assert {pin.name for pin in pins} == {"nvidia-cutlass-dsl", "apache-tvm-ffi"}
    assert all(bounds[pin.name] in pin.specifier for pin in pins)


@every_package_with_code
def test_a_readme_gives_pip_every_sibling_that_it_would_look_up(package):
    readme = (ROOT / "packages" / package / "README.md").read_text()
    lines = re.findall(r"^pip install (\./packages/.*)", readme, re.MULTILINE)
    assert lines
    for line in lines:
        groups = re.findall(r"packages/native-\{?([a-z,-]+)", line)
        named = {f"native-{name}" for group in groups for name in group.split(",")}
        needed = (Requirement(r).name for n in named for r in FILES[n]["project"]["dependencies"])
        assert {package, *needed} & set(FILES) <= named
