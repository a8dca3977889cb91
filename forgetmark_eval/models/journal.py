"""Remember a server's answers until a check ends, so that a killed run does not ask again."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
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

    def once(self, request: Any, ask: Callable[[], Any]) -> Any:
        if (name := digest(request)) not in self._answers:
            self._answers[name] = answer = ask()
            if self._path:
                with self._lock, self._path.open("a", encoding="ascii") as file:
                    file.write("\n" + json.dumps({name: answer}))
        return self._answers[name]

    def discard(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
