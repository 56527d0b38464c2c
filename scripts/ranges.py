"""Check that the packages' versions and ranges follow their source. See docs/releasing.md."""

import io
import subprocess
import sys
import tarfile
import tomllib
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

import interfaces
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[1]
UNTAGGED = ROOT / "scripts" / "untagged_releases.txt"


class Package:
    """What goes into a package's wheel, at one commit or in the checkout."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.source = {path: data for path, data in files.items() if path.startswith("src/")}
        self.project = tomllib.loads(files["pyproject.toml"].decode())["project"]
        self.name: str = self.project["name"]
        self.version = Version(self.project["version"])

    @cached_property
    def requirements(self) -> dict[str, Requirement]:
        extras = self.project.get("optional-dependencies", {}).values()
        lines = (line for group in (self.project["dependencies"], *extras) for line in group)
        return {needed.name: needed for needed in map(Requirement, lines)}

    @cached_property
    def ranges(self) -> dict[str, SpecifierSet]:
        return {name: needed.specifier for name, needed in self.requirements.items()}

    @cached_property
    def modules(self) -> interfaces.Modules:
        def dotted(path: str) -> str:
            return ".".join(Path(path).with_suffix("").parts[1:]).removesuffix(".__init__")

        return {dotted(p): data.decode() for p, data in self.source.items() if p.endswith(".py")}

    def admits(self, sibling: "Package") -> bool:
        wanted = self.ranges.get(sibling.name)
        return wanted is not None and wanted.contains(sibling.version, prereleases=True)


#: The packages of one commit or of the checkout, by name. These were tested together.
Tree = dict[str, Package]


def git(*arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)
    if done.returncode:
        why = done.stderr.decode().strip()
        sys.exit(f"ranges: {why}\nThis needs the whole history: git fetch --unshallow --tags")
    return done.stdout


def tree_of(files: Mapping[str, bytes]) -> Tree:
    folders: dict[str, dict[str, bytes]] = {}
    for path, data in files.items():
        _, folder, inner = path.split("/", 2)
        folders.setdefault(folder, {})[inner] = data
    return {name: Package(its) for name, its in folders.items() if "pyproject.toml" in its}


def checkout() -> Tree:
    listed = git("ls-files", "-z", "--cached", "--others", "--exclude-standard", "packages/*/*")
    paths = (path for path in listed.decode().split("\0") if (ROOT / path).is_file())
    return tree_of({path: (ROOT / path).read_bytes() for path in paths})


def at_commit(commit: str) -> Tree:
    with tarfile.open(fileobj=io.BytesIO(git("archive", commit, "packages/*/*"))) as archive:
        opened = ((member.name, archive.extractfile(member)) for member in archive)
        return tree_of({path: file.read() for path, file in opened if file})


def releases() -> Iterator[tuple[Package, Tree]]:
    """Each released package, with the siblings that it was tested beside."""
    for line in UNTAGGED.read_text().splitlines():
        if commit := line.partition("#")[0].strip():
            tree = at_commit(commit)
            yield from ((package, tree) for package in tree.values())
    for tag in git("tag", "--merged", "HEAD", "--list", "native-*-v*").decode().split():
        tree = at_commit(tag)
        yield tree[tag.rpartition("-v")[0]], tree


def problems() -> list[str]:
    """Each says what is wrong, and the edit that puts it right."""
    now, released = checkout(), list(releases())
    found: list[str] = []
    versions = {(old.name, old.version) for old, _ in released}
    for package in now.values():
        found += _excluded_siblings(package, now)
    for old, its_tree in released:
        if old.name in now:
            found += _reused_version(old, now[old.name])
            unreleased = (p for p in now.values() if (p.name, p.version) not in versions)
            found += [text for p in unreleased for text in _stale_bound(p, old, now[old.name])]
        for sibling in now.keys() & its_tree.keys():
            found += _broken_release(old, its_tree[sibling], now[sibling])
    return sorted(set(found))


def _excluded_siblings(package: Package, now: Tree) -> Iterator[str]:
    """Such a range would send an installer to an index for that name."""
    for name, wanted in package.ranges.items():
        if name in now and not package.admits(now[name]):
            why = f"{package.name} requires {name}{wanted}, which excludes {now[name].version}"
            yield _edit(why, package, _range_from(package, now[name]))


def _reused_version(old: Package, new: Package) -> Iterator[str]:
    if new.version == old.version and (new.source, new.project) != (old.source, old.project):
        why = f"{new.name} has changed since its release, and pip would not replace {old.version}"
        major, minor, patch = old.version.major, old.version.minor, old.version.micro
        yield _edit(why, new, f'version = "{major}.{minor}.{patch + 1}"')


def _stale_bound(package: Package, old: Package, new: Package) -> Iterator[str]:
    """The next release of `package` is tested only with `new`, so it may not accept `old`."""
    if package.source and package.admits(old) and old.version < new.version:
        if old.source != new.source:
            why = f"{package.name} accepts an earlier {old.name} than it is tested with"
            yield _edit(why, package, _range_from(package, new))


def _broken_release(released: Package, before: Package, after: Package) -> Iterator[str]:
    """A released range cannot be narrowed, so the sibling's version has to leave it."""
    if released.admits(after) and before.source != after.source:
        if lost := interfaces.lost(released.modules, before.modules, after.modules):
            why = (
                f"{released.name} {released.version} accepts {after.name} {after.version}, which "
                f"no longer has {', '.join(lost[:3])}{' and more' if lost[3:] else ''}"
            )
            bounds = (b.version for b in released.ranges[after.name] if b.operator == "<")
            limit = min(map(Version, bounds))
            yield _edit(why, after, f'version = "{limit.major}.{limit.minor}.{limit.micro}"')


def _range_from(package: Package, sibling: Package) -> str:
    version, extras = sibling.version, package.requirements[sibling.name].extras
    name = f"{sibling.name}[{','.join(sorted(extras))}]" if extras else sibling.name
    return f'"{name}>={version},<{version.major}.{version.minor + 1}"'


def _edit(why: str, package: Package, line: str) -> str:
    return f"{why}.\n  In packages/{package.name}/pyproject.toml, write: {line}"


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or None)
