"""Writes results so that a reader sees the old file or the whole new one, never a part."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4


def writable_path(text: str) -> Path:
    """An argument type that refuses, before any work is done, a file that could not be written."""
    path = Path(text)
    try:
        if text.endswith(("/", os.sep)) or (path.exists() and not path.is_file()):
            raise argparse.ArgumentTypeError(f"{text!r} is not a regular file")
        if path.exists() and not os.access(path, os.W_OK):
            raise argparse.ArgumentTypeError(f"{text!r} is read-only")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: {error.strerror}") from error
    return path


def replace_file(path: Path, content: bytes) -> None:
    path = path.resolve()  # a link stays a link
    draft = path.with_name(f".{uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the name on an empty file
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def one_at_a_time(folder: Path) -> Iterator[None]:
    """Keeps out other processes that ask the same, where the file system can lock a folder."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def write_json(path: Path, value: Any) -> None:
    replace_file(path, f"{_laid_out(value, '')}\n".encode())


def _laid_out(value: Any, indent: str) -> str:
    """Gives each item a line, but keeps a flat record in a list on one, for readable diffs."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{json.dumps(key)}: {_laid_out(item, inner)}" for key, item in value.items()]
        opening, closing = "{}"
    elif isinstance(value, list) and value:
        lines = [_one_line(item) if _is_flat(item) else _laid_out(item, inner) for item in value]
        opening, closing = "[]"
    else:
        return _one_line(value)
    return f"{opening}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{closing}"


def _is_flat(item: Any) -> bool:
    return isinstance(item, dict) and not any(isinstance(v, dict | list) for v in item.values())


def _one_line(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
