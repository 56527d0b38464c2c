"""Release one package. Nothing is pushed or uploaded: see docs/releasing.md."""

import argparse
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path
from typing import Any

import ranges
from packaging.metadata import Metadata
from packaging.version import InvalidVersion, Version

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = {file.parent.name: file for file in sorted(ROOT.glob("packages/*/pyproject.toml"))}
BUMPS = ("major", "minor", "patch")


class Refusal(Exception):
    """Why the release cannot be made."""


def run(*command: str | Path) -> str:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise Refusal(f"`{' '.join(map(str, command))}` failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def project(package: str) -> dict[str, Any]:
    return tomllib.loads(PACKAGES[package].read_text())["project"]


def check_wheel(package: str, wheel: Path) -> None:
    """Its metadata is valid, and it holds exactly the package's committed source."""
    files = run("git", "-C", PACKAGES[package].parent, "ls-files", "-z", "src").split("\0")
    committed = {file.removeprefix("src/") for file in files if file}
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
        (metadata,) = (name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        Metadata.from_email(archive.read(metadata), validate=True)
    if shipped != committed:
        raise Refusal(f"the wheel and the committed source differ in {sorted(shipped ^ committed)}")


def build(tag: str) -> None:
    """Build and check what `tag` names. The wheel is made from the sdist, which proves both."""
    package, _, version = tag.rpartition("-v")
    if package not in PACKAGES:
        raise Refusal(f"{tag!r} is not PACKAGE-vVERSION for one of {', '.join(PACKAGES)}")
    if version != (declared := project(package)["version"]):
        raise Refusal(f"{package} is at version {declared}, not {version}")
    if problems := ranges.problems():
        raise Refusal("\n".join(["make these edits and commit first:", *problems]))
    out = ROOT / "dist" / tag
    run("uv", "build", "--no-sources", "--no-create-gitignore", "-o", out, PACKAGES[package].parent)
    (wheel,) = out.glob("*.whl")
    check_wheel(package, wheel)
    print(f"Built and checked {out.relative_to(ROOT)}")


def release(package: str, wanted: str) -> None:
    """Bump, build, check, commit and tag. A failed build or check undoes the bump."""
    if changes := run("git", "status", "--short"):
        raise Refusal(f"commit or remove these changes first:\n{changes}")
    file, current = PACKAGES[package], Version(project(package)["version"])
    set_version = "uv", "version", "--frozen", "--short", "--project", file.parent
    try:
        version = Version(
            run(*set_version, "--dry-run", "--bump", wanted) if wanted in BUMPS else wanted
        )
    except InvalidVersion:
        raise Refusal(f"{wanted!r} is neither a version nor one of {', '.join(BUMPS)}") from None
    tag, title = f"{package}-v{version}", f"Release {package} {version}"
    if version < current:
        raise Refusal(f"{package} is already at {current}, which is later than {version}")
    for earlier in run("git", "tag", "--list", f"{package}-v*").split():
        if Version(earlier.rpartition("-v")[2]) == version:
            raise Refusal(f"{earlier} is already released")

    before = file.read_bytes()
    try:
        run(*set_version, str(version))
        build(tag)
        if file.read_bytes() != before:
            run("git", "commit", "--message", title, "--", file)
    except BaseException:
        file.write_bytes(before)
        raise
    run("git", "tag", "--annotate", "--message", title, tag)
    print(f"Tagged {tag}. To publish it: git push --atomic origin HEAD {tag}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="release", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    tag = commands.add_parser("tag", help="bump, build, check, commit and tag")
    tag.add_argument("package", choices=PACKAGES)
    tag.add_argument("version", help=f"a version, or one of {', '.join(BUMPS)}")
    commands.add_parser("build", help="build and check what a tag names").add_argument("tag")
    options = parser.parse_args()
    try:
        if options.command == "tag":
            release(options.package, options.version)
        else:
            build(options.tag)
    except Refusal as refusal:
        sys.exit(f"release: {refusal}")


if __name__ == "__main__":
    main()
