"""Remember a server's answers, each with its time, so that an interrupted check does not ask for them again."""

import math
import shutil
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from random import SystemRandom
from typing import Any, NamedTuple

from forgetmark_eval.hashing import digest
from forgetmark_eval.jobs.cache import Cache

Request = Callable[[], Any]

# A mark changes half of the answers, so a swap of the model passes this many about once in a million times.
_SPOT_CHECKS = 20
_SAME_SCORE = 0.05


class Answer(NamedTuple):
    value: Any
    """None if the request failed."""
    time: datetime


class Journal:
    def __init__(self, folder: Path | None, run: str, *, lasting: bool) -> None:
        """With no `folder`, nothing is kept. A `lasting` journal has samples, which must not be drawn again."""
        self.opened, self.lasting = datetime.now(UTC), lasting
        self.reused: dict[str, tuple[Request, Any]] = {}
        """The requests that an earlier run has answered, with those answers."""
        self._cache = Cache(folder, outlasts_upgrades=True) if folder else None
        self._repeatable: set[str] = set()
        self._run = run
        self._fresh: dict[str, Answer] = {}
        self._trusts_earlier = True

    def once(self, question: Any, request: Request, *, repeatable: bool) -> Answer:
        """A failure is not written down, so the next run asks again. Only a `repeatable` answer can be confirmed."""
        # With the run, so that a list of the files cannot confirm a guessed key.
        if (name := digest(self._run, question)) in self._fresh:
            return self._fresh[name]
        if self._cache and self._trusts_earlier and (earlier := self._cache.get([name])):
            self.reused[name] = request, earlier[0]
            if repeatable:
                self._repeatable.add(name)
            return Answer(earlier[0], datetime.fromisoformat(earlier[1]))
        return self._ask(name, request)

    def confirm(self, ask_all: Callable[[Callable[[str], Any], Sequence[str], str], list[Any]]) -> bool:
        """Repeat a sample of the reused requests. Unless all get their old answers, no old answer is used again."""
        # Whoever could foresee the choice could edit the other answers.
        sample = SystemRandom().sample(sorted(self._repeatable), min(_SPOT_CHECKS, len(self._repeatable)))
        answers = ask_all(lambda name: self._ask(name, self.reused[name][0]).value, sample, "Confirming")
        same = [_same(new, self.reused[name][1]) for name, new in zip(sample, answers, strict=True) if new]
        if sample and len(same) == len(sample) and all(same):
            return True
        self._trusts_earlier = False
        if not all(same):
            self.discard()
            for name, answer in self._fresh.items():
                self._write(name, answer)
        return False

    def discard(self) -> None:
        if self._cache:
            shutil.rmtree(self._cache.folder, ignore_errors=True)

    def _ask(self, name: str, request: Request) -> Answer:
        self._fresh[name] = answer = Answer(request(), datetime.now(UTC))
        self._write(name, answer)
        return answer

    def _write(self, name: str, answer: Answer) -> None:
        if self._cache and answer.value is not None:
            self._cache.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._cache.put([name], [answer.value, answer.time.isoformat()])


def _same(new: str | float, old: str | float) -> bool:
    return new == old if isinstance(new, str) else math.isclose(new, float(old), abs_tol=_SAME_SCORE)
