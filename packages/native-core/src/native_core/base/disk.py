"""Shared libraries in the cache. They are executable code, so they are private and checked.

A library ends with the SHA-256 of what precedes it. The dynamic loader ignores those bytes, and
would crash on a truncated file.
"""

import errno
import hashlib
import os
from pathlib import Path

from native_core.base.interrupts import reraise_interrupt

_DIGEST_BYTES = hashlib.sha256().digest_size


def claim_directory(directory: Path) -> None:
    """Create `directory`, and raise OSError if another user could put a file there."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = directory.stat()
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
        raise PermissionError(errno.EACCES, "other users can write there")


def publish(draft: Path, path: Path) -> None:
    """Seal the library `draft`, and move it to `path` in one step."""
    content = draft.read_bytes()
    draft.write_bytes(content + hashlib.sha256(content).digest())
    draft.replace(path)


def verify(path: Path) -> None:
    """Raise OSError unless `path` is as it was published."""
    content = path.read_bytes()
    if hashlib.sha256(content[:-_DIGEST_BYTES]).digest() != content[-_DIGEST_BYTES:]:
        raise OSError(errno.EBADMSG, "its checksum does not match")


def is_sound(path: Path) -> bool:
    try:
        verify(path)
    except OSError as error:
        reraise_interrupt(error)
        return False
    return True
