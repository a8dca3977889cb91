"""Write files and folders so that they appear whole or not at all."""

import os
import platform
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout
from platformdirs import user_state_path
from safetensors import SafetensorError

from forgetmark_eval.errors import ForgetMarkError, first_line
from forgetmark_eval.hashing import digest
from forgetmark_eval.schema import Record

_WRITER = re.compile(r"(\d+)-[0-9a-f]+\.draft")


def file_stem(text: str) -> str:
    """Short enough for any file system in any script, and never a path or a hidden file."""
    return re.sub(r"[^\w.]+", "-", text)[:50].lstrip(".")


def beside(file: Path, name: str, suffix: str) -> Path:
    """Where to keep something with the digest `name` about `file`: in the user's own state, if not next to it."""
    if (file := file.resolve()).is_file() and os.access(file.parent, os.W_OK):
        return file.with_name(f"{file.name}.{name[:16]}.{suffix}")
    return in_own_state(name, suffix)


def in_own_state(name: str, suffix: str) -> Path:
    return user_state_path("forgetmark-eval") / f"{name[:32]}.{suffix}"


def require_new(path: Path) -> None:
    """Refuse an output that exists or could not be written, before any work is spent on it."""
    if os.path.lexists(path):
        raise _exists(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise ForgetMarkError(f"Cannot write in {path.parent}. Choose another output path.")


def require_new_folder(path: Path) -> None:
    """As `require_new`, but an empty folder holds nothing to lose."""
    if path.is_mount():
        raise ForgetMarkError(f"{path} is a mount point, which cannot be replaced at once. Name a folder inside it.")
    if not path.is_dir() or any(path.iterdir()):
        require_new(path)


@contextmanager
def atomic_file(path: Path, *, private: bool = False, overwrite: bool = True) -> Iterator[Path]:
    """Yield a path to write, which takes the name `path` once it is complete."""
    with _drafting(path) as draft:
        draft.touch(mode=0o600 if private else 0o666, exist_ok=False)
        mode = draft.stat().st_mode
        yield draft
        draft.chmod(mode)  # Some writers put a file of their own in its place.
        _flush(draft)
        if overwrite:
            draft.replace(path)
        else:
            # Unlike a rename, a link fails if another process took the name meanwhile.
            try:
                os.link(draft, path)
            except FileExistsError:
                raise _exists(path) from None
            except OSError:  # FAT and some network drives have no links.
                require_new(path)
                draft.replace(path)


def write_text(path: Path, text: str, *, private: bool = False, overwrite: bool = True) -> None:
    with atomic_file(path, private=private, overwrite=overwrite) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def save_result(result: Record, path: Path) -> None:
    write_text(path, result.model_dump_json(indent=1) + "\n")


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which takes the name `path` once it is complete."""
    with _drafting(path) as draft:
        draft.mkdir()
        yield draft
        for file in draft.rglob("*"):
            if file.is_file():
                _flush(file)
        require_new_folder(path)
        draft.replace(path)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keep a second command out of `folder`. The lock dies with its process, and its holder may take it again."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=0, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise ForgetMarkError(f"Another command is using {folder}. Wait for it, or choose another output.") from None
    try:
        yield
    finally:
        lock.release()


def remove_if_unused(folder: Path) -> None:
    if {entry.name for entry in folder.iterdir()} <= {".lock"}:
        shutil.rmtree(folder)


@contextmanager
def _drafting(path: Path) -> Iterator[Path]:
    """Yield a hidden name beside `path`. It names its writer, so that the next one can clear up after a kill."""
    prefix = f".{path.name}.{digest(platform.node())[:6]}-"
    draft = path.with_name(f"{prefix}{os.getpid()}-{secrets.token_hex(4)}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for name in os.listdir(path.parent):  # noqa: PTH208
            writer = name.startswith(prefix) and _WRITER.fullmatch(name, len(prefix))
            if writer and not psutil.pid_exists(int(writer[1])):
                _remove(path.with_name(name))
        yield draft
    # When the disk is full, torch and safetensors raise their own errors.
    except (OSError, RuntimeError, SafetensorError) as error:
        cause = next((raised for raised in (error, error.__context__) if isinstance(raised, OSError)), error)
        reason = getattr(cause, "strerror", None) or first_line(cause)
        raise ForgetMarkError(f"Cannot write {path}: {reason}. Fix that and run again.") from error
    finally:
        _remove(draft)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _exists(path: Path) -> ForgetMarkError:
    return ForgetMarkError(f"{path} already exists and is never overwritten. Choose another output path.")
