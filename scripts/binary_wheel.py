"""Pack machine code as a wheel, whose files go into the `native_ops_prebuilt` namespace package."""

import hashlib
import platform
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

from native_core.base.prebuilt import PACKAGE


def write(
    name: str, owner: str, summary: str, files: Mapping[str, bytes], needs: Sequence[str], out: Path
) -> Path:
    """`owner` is the package whose source the files were built from, and gives the version.

    The version ends in a digest, because the files can change while the owner's version does not.
    """
    version = metadata.version(owner)
    digest = hashlib.sha256(b"".join(path.encode() + files[path] for path in sorted(files)))
    fields = [
        ("Metadata-Version", "2.1"),
        ("Name", name),
        ("Version", f"{version}+{digest.hexdigest()[:8]}"),
        ("Summary", summary),
        *(("Requires-Dist", requirement) for requirement in (f"{owner}=={version}", *needs)),
    ]
    info = f"{name.replace('-', '_')}-{dict(fields)['Version']}.dist-info"
    # What is linked here may need this machine's C library, or a later one.
    tag = f"py3-none-manylinux_{platform.libc_ver()[1].replace('.', '_')}_{platform.machine()}"
    contents = {f"{PACKAGE}/{path}": content for path, content in files.items()} | {
        f"{info}/METADATA": "".join(f"{key}: {value}\n" for key, value in fields).encode(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
    }
    remove_earlier(name, out)
    with tempfile.TemporaryDirectory() as tree:
        for path, content in contents.items():
            Path(tree, path).parent.mkdir(parents=True, exist_ok=True)
            Path(tree, path).write_bytes(content)
        pack = [sys.executable, "-m", "wheel", "pack", "--dest-dir", str(out), tree]
        subprocess.run(pack, check=True, stdout=subprocess.DEVNULL)
    return out / f"{info.removesuffix('.dist-info')}-{tag}.whl"


def remove_earlier(name: str, out: Path) -> None:
    """`pip install FOLDER/*.whl` would refuse two versions of one package."""
    for wheel in out.glob(f"{name.replace('-', '_')}-*.whl"):
        wheel.unlink()
