"""Hash large files once. As in git's index, a file that the system says is untouched keeps its digest."""

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.jobs.cache import Cache, Inputs

_WORTH_BYTES = 2**28
_TAIL_BYTES = 2**16
# A file that is older than this was the same when it was loaded. Some file systems count in steps of two seconds.
_SETTLED = time.time() - 2


def remembered(files: Sequence[Path], inputs: Inputs, compute: Callable[[], str]) -> str:
    """The result of `compute`, which depends on `inputs` and the contents of `files` alone."""
    states = [file.stat() for file in files]
    if sum(state.st_size for state in states) < _WORTH_BYTES or any(state.st_ctime > _SETTLED for state in states):
        return compute()
    key = (inputs, list(map(_stamp, files, states, strict=True)))
    cache = Cache(user_cache_path("forgetmark") / "digests")
    with suppress(OSError, ValueError):
        if isinstance(found := cache.get(key), str):
            return found
    result = compute()
    with suppress(ForgetMarkError):  # A cache that cannot be written only costs time.
        cache.put(key, result)
    return result


def _stamp(path: Path, state: os.stat_result) -> list[object]:
    """A read-only image may give all its files one time, so the last bytes count too."""
    with path.open("rb") as file:
        file.seek(max(0, state.st_size - _TAIL_BYTES))
        tail = hashlib.sha256(file.read()).hexdigest()
    return [str(path.resolve()), state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns, tail]
