"""Build, with no GPU, every wheel that an NVIDIA install needs: see docs/releasing.md."""

import argparse
import io
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import binary_wheel
import torch
from packaging.requirements import Requirement
from release import PACKAGES, ROOT, Refusal, project, run
from rich import progress

from native_core import active_registry
from native_core.base import disk
from native_core.gate import build as gate_build
from native_core.gate import files as gate_files
from native_core.kit.common import listed_specs
from native_core.plugin import settings
from native_cutedsl import archives, shim, store
from native_cutedsl.build import SHIM_NAME
from native_cutedsl.cache import precompile
from native_cutedsl.device import PREBUILT, RUNS_CODE_OF
from native_cutedsl.versions import LIBRARIES, OLDEST_DRIVER, installed_version

#: Each has a gate of its own, since the gate uses torch's internal C++ interface.
TORCH_RELEASES = "2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1", "2.15.0", "2.16.0"
SHIM = "native-cutedsl-shim"
MOST_MIB_OF_SM_90 = 55

_FOR_NVIDIA = [Requirement(r).name for r in project("native-ops")["optional-dependencies"]["cuda"]]
OP_PACKAGES = [name for name in _FOR_NVIDIA if name.startswith("native-ops-")]


def check_environment() -> None:
    for major, libraries in LIBRARIES.items():
        if major > OLDEST_DRIVER[0] and installed_version(libraries):
            why = f"kernels made with {libraries} do not load on a CUDA {OLDEST_DRIVER[0]} driver"
            raise Refusal(f"{why}; use `hatch run prebuilt:build`, which installs without it")
    if archives.installed():
        raise Refusal("prebuilt kernels are installed here; use `hatch run prebuilt:build`")


def kernel_wheel(package: str, arch: str, sample: int | None, out: Path) -> None:
    module = package.replace("-", "_")
    specs = sorted(
        listed_specs(import_module(f"{module}.ops").OPS, "cutedsl", PREBUILT[arch]), key=repr
    )
    if sample:
        specs = specs[:: -(-len(specs) // sample)]

    def track(items: Iterable[Any], total: int) -> Iterable[Any]:
        return progress.track(items, f"{package}, {total} kernels for {arch}", total)

    precompile(specs, arch, track=track)
    content = io.BytesIO()
    with ZipFile(content, "w") as archive:
        archive.comment = store.source_digest(module).encode()
        for spec in specs:
            library = store.entry_path(spec, arch).read_bytes()
            if SHIM_NAME.encode() not in library:
                raise Refusal(f"{spec} could not be linked with the shim alone")
            archive.writestr(ZipInfo(store.kernel_name(spec, arch)), library, ZIP_DEFLATED, 9)
    name, summary = f"{package}-{arch.replace('_', '')}", f"The {arch} kernels of {package}"
    files = {f"{archives.FOLDER}/{arch}/{module}.zip": content.getvalue()}
    wheel = binary_wheel.write(name, package, summary, files, [SHIM], out)
    print(f"{name}: {len(specs)} kernels, {wheel.stat().st_size / 2**20:.1f} MiB")


def build_shim() -> Path:
    path = settings.cache_dir / shim.FOLDER / shim.library_name()
    disk.claim_directory(path.parent)
    shim.build_at(path)
    return path


def build_gate(release: str) -> Path:
    """Another torch than this process's is only unpacked, for its headers and libraries."""
    with tempfile.TemporaryDirectory(dir=settings.cache_dir) as place:
        root = Path(torch.__file__).parent
        if release != torch.__version__.partition("+")[0]:
            options = "--no-deps", "--python", sys.executable, "--target", place
            run("uv", "pip", "install", *options, f"torch==={release}")
            root = Path(place, "torch")
        commit = runpy.run_path(str(root / "version.py"))["git_version"]
        # Every release from 2.7 has the new ABI of libstdc++.
        name = gate_files.library_name(release, commit, has_new_abi=True)
        path = settings.cache_dir / gate_files.FOLDER / name
        gate_build.build_at(path, str(root), "1", gate_build.typed_symbols(active_registry().ops))
    return path


def build_gates(releases: Sequence[str]) -> list[Path]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        gates = pool.map(build_gate, releases)
        return list(progress.track(gates, f"{len(releases)} gates", len(releases)))


def shared_wheels(gates: Sequence[Path], shim_path: Path, out: Path) -> None:
    """Those that are the same for every architecture."""
    for name, owner, summary, libraries in (
        ("native-core-gate", "native-core", "The C++ gate, for each torch release", gates),
        (SHIM, "native-cutedsl", "Launches kernels through the CUDA driver", [shim_path]),
    ):
        files = {f"{path.parent.name}/{path.name}": path.read_bytes() for path in libraries}
        binary_wheel.write(name, owner, summary, files, [], out)
    for package in "native-core", *_FOR_NVIDIA:
        binary_wheel.remove_earlier(package, out)
        source = PACKAGES[package].parent
        run("uv", "build", "--wheel", "--no-sources", "--no-create-gitignore", "-o", out, source)


def build(options: argparse.Namespace) -> None:
    check_environment()
    settings.cache_dir, settings.compile = options.cache.absolute(), "allow"
    shim_path = build_shim()
    gates = [] if options.only else build_gates(options.torch)
    for arch in dict.fromkeys(RUNS_CODE_OF.get(arch, arch) for arch in options.arch):
        out = options.out.absolute() / arch
        out.mkdir(parents=True, exist_ok=True)
        for package in [options.only] if options.only else OP_PACKAGES:
            kernel_wheel(package, arch, options.sample, out)
        if not options.only:
            shared_wheels(gates, shim_path, out)
        mib = sum(wheel.stat().st_size for wheel in out.glob("*.whl")) / 2**20
        print(f"{out}: {mib:.1f} MiB")
        if arch == "sm_90" and mib > MOST_MIB_OF_SM_90:
            raise Refusal(f"the sm_90 wheels must stay under {MOST_MIB_OF_SM_90} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(prog="prebuilt:build", description=__doc__)
    add = parser.add_argument
    add("arch", nargs="+", choices=[*PREBUILT, *RUNS_CODE_OF])
    add("--only", choices=OP_PACKAGES, help="build this op package's kernels, and nothing else")
    add("--torch", nargs="+", default=TORCH_RELEASES, metavar="RELEASE", help="only these gates")
    add("--sample", type=int, metavar="N", help="only so many kernels of each package, for a test")
    add("--out", type=Path, default=ROOT / "dist", help="gets a folder for each architecture")
    add("--cache", type=Path, default=ROOT / "build" / "prebuilt", help="a later run resumes here")
    started = time.monotonic()
    try:
        build(parser.parse_args())
    except (Refusal, RuntimeError, gate_build.BuildError) as refusal:
        sys.exit(f"prebuilt: {refusal}")
    print(f"That took {(time.monotonic() - started) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
