"""Remember a server's answers until a check ends, so that a killed run does not ask again."""

import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from forgetmark_eval.hashing import digest


class Journal:
    def __init__(self, path: Path | None) -> None:
        self._path, self._lock = path, threading.Lock()
        self._answers: dict[str, Any] = {}
        if path:
            path.touch(mode=0o600)
            for line in path.read_text("ascii").splitlines():
                with suppress(ValueError):  # A kill can cut a line short.
                    self._answers |= json.loads(line)
        self.inherited = len(self._answers)

    def once(self, request: Any, ask: Callable[[], Any]) -> Any:
        """A failure or an empty answer is not written down, so the next run asks again."""
        if (name := digest(request)) not in self._answers:
            self._answers[name] = None  # What remains if the request fails.
            self._answers[name] = answer = ask()
            if answer and self._path:
                with self._lock, open(self._path, "a", encoding="ascii", opener=partial(os.open, mode=0o600)) as file:
                    file.write("\n" + json.dumps({name: answer}))
        return self._answers[name]

    @property
    def has_gaps(self) -> bool:
        return not all(self._answers.values())

    def discard(self) -> None:
        self._answers, self.inherited = {}, 0
        if self._path:
            self._path.unlink(missing_ok=True)
