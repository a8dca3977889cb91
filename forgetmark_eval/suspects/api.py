"""The back end for an OpenAI-compatible server. Imports no torch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import product
from typing import Any

from forgetmark_eval.suspects.dialect import Dialect
from forgetmark_eval.suspects.journal import Answer, Journal
from forgetmark_eval.suspects.protocol import FirstTokens, Samples, Sampling, in_samples
from forgetmark_eval.suspects.server import Server, attempt


@dataclass(frozen=True)
class ApiSuspect:
    server: Server
    dialect: Dialect
    journal: Journal
    times: dict[str, list[datetime]] = field(default_factory=lambda: defaultdict(list))
    """By kind, when the server gave each answer, which may have been in an earlier run."""

    def score(self, pairs: Sequence[tuple[str, str]]) -> list[float | None]:
        template = self.dialect.template
        texts = [(template.prompt(key), template.continuation(value)) for key, value in pairs]
        answers = self._ask(
            lambda text: self.server.score(text[0], text[1], self.dialect), texts, "Scoring", repeatable=True
        )
        return self._values("scores", answers)

    def reply(self, questions: Sequence[str], max_tokens: int) -> list[str | None]:
        request = partial(self.server.reply, dialect=self.dialect, max_tokens=max_tokens)
        return self._values("replies", self._ask(request, questions, "Asking", repeatable=True))

    def sample(self, questions: Sequence[str], sampling: Sampling) -> list[Samples | None]:
        """Not from a model that must reason: each sample would cost all of that reasoning."""
        if self.dialect.reasoning.room:
            return []
        size = self.dialect.choices
        draws = list(product(questions, range(per_key := sampling.count // size)))
        answers = self._ask(lambda draw: self.server.sample(draw[0], self.dialect, sampling), draws, "Sampling")
        times = [answer.time for answer in answers]
        self.times["samples"] += [min(times[first : first + per_key]) for first in range(0, len(times), per_key)]
        return in_samples([text for answer in answers for text in answer.value or [None] * size], sampling.count)

    def first_tokens(self, questions: Sequence[str], sampling: Sampling) -> list[FirstTokens | None]:
        wanted = [(question, "first tokens") for question in questions if self.dialect.top_logprobs]
        answers = self._ask(lambda one: self.server.first_tokens(one[0], self.dialect), wanted, "Reading first tokens")
        return self._values("first_tokens", answers)

    def _ask(
        self, request: Callable[[Any], Any], questions: Sequence[Any], label: str, *, repeatable: bool = False
    ) -> list[Answer]:
        def once(question: Any) -> Answer:
            return self.journal.once(question, partial(attempt, request, question), repeatable=repeatable)

        return self.server.ask_all(once, questions, label) if questions else []

    def _values(self, kind: str, answers: Sequence[Answer]) -> list[Any]:
        self.times[kind] += [answer.time for answer in answers]
        return [answer.value for answer in answers]
