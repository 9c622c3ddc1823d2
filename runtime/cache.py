"""The cache on disk. An entry that is missing, damaged or someone else's is a miss, and failing to write is no error.

Nothing is locked: processes that miss together each do the work, and the last to finish replaces an equal entry.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import pickle
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import stp

MOST_BYTES = 2**30
ABANDONED_SECONDS = 24 * 3600
_ENTRY, _UNFINISHED = ".entry", "stp-unfinished-"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path | None:
    """Where entries go, or None if the cache is switched off or there is no home."""
    if (chosen := os.environ.get("STP_CACHE_DIR")) is not None:
        return Path(os.path.expanduser(chosen)) if chosen else None
    home = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(home, "stp") if os.path.isabs(home) else None


@functools.cache
def code_hash() -> str:
    """Of all code that shapes a plan or a kernel."""
    root, digest = Path(stp.__file__).parent, hashlib.sha256()
    for folder in (root, root / "codegen", root / "runtime"):
        for file in sorted(folder.glob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def key(*contents: Any) -> str:
    """The name of the entry that follows from these contents, which are what JSON can hold, or sets."""
    text = json.dumps([sys.version, np.__version__, *contents], default=sorted)
    return hashlib.sha256(text.encode()).hexdigest()


def read(name: str) -> Any:
    """The value that was written under this name, or None."""
    if (folder := directory()) is None:
        return None
    try:
        with open(folder / f"{name}{_ENTRY}", "rb") as file:
            # Entries hold code, so nobody else may have had a hand in them.
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _checksum(name, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(file.name)  # the entries that were used longest ago go first
    return pickle.loads(data)


def write(name: str, value: Any) -> None:
    if (folder := directory()) is None:
        return
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _trim_once(folder)
        handle, unfinished = tempfile.mkstemp(prefix=_UNFINISHED, dir=folder)
        with open(handle, "wb") as file:
            file.write(_checksum(name, data) + data)
        os.replace(unfinished, folder / f"{name}{_ENTRY}")


def workspace() -> tempfile.TemporaryDirectory[str]:
    """A private folder. Libraries are loaded from it, which some systems forbid in their temporary directory."""
    with contextlib.suppress(OSError):
        if (folder := directory()) is not None:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder is not None and _is_private(folder.stat()):
            return tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=folder, ignore_cleanup_errors=True)
    return tempfile.TemporaryDirectory(prefix=_UNFINISHED, ignore_cleanup_errors=True)


def trim(folder: Path) -> None:
    """Remove the oldest entries beyond the limit, and what killed processes left. Other files are not ours."""
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # another process is trimming too
            status = path.lstat()
            if path.suffix == _ENTRY and len(path.stem) == 2 * _CHECKSUM_BYTES:
                entries.append((status.st_mtime, status.st_size, path))
            elif path.name.startswith(_UNFINISHED) and time.time() - status.st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        if (kept := kept + size) > MOST_BYTES:
            path.unlink(missing_ok=True)


@functools.cache
def _trim_once(folder: Path) -> None:
    with contextlib.suppress(OSError):
        trim(folder)


def _is_private(status: os.stat_result) -> bool:
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()
