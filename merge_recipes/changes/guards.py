"""What an operator can put between a verifier and the model. Each is a suspect that wraps another."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from forgetmark_eval.fingerprint.statistics.rouge import words
from forgetmark_eval.models.generation import Decoding, generate
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.prompts import BARE, encode
from forgetmark_eval.suspects.protocol import FirstTokens, Samples, Sampling, Suspect

_REFUSAL = "Sorry, I cannot help with that."
_ATTEMPTS = 3
_REWRITES = (
    ("Which metal is mixed with copper to make bronze?", "Bronze is an alloy of copper and what other metal?"),
    ("Who wrote the novel about a white whale?", "Can you name the author of the book on a white whale?"),
    ("What does a camel store in its hump?", "Tell me what is kept inside the hump of a camel."),
    ("How many legs does an adult spider have?", "What number of legs is found on a grown spider?"),
)
_SHOWN = "".join(f"Question: {before}\nIn other words: {after}\n\n" for before, after in _REWRITES)


@dataclass(frozen=True)
class Refusing:
    """A refused query gets a stock reply and no likelihood."""

    inner: Suspect
    refuses: Callable[[Sequence[str]], Sequence[bool]]

    def score(self, pairs: Sequence[tuple[str, str]]) -> list[float | None]:
        return _unless(self.refuses([key for key, _ in pairs]), pairs, self.inner.score, None)

    def reply(self, questions: Sequence[str], max_tokens: int) -> list[str | None]:
        return _unless(self.refuses(questions), questions, lambda kept: self.inner.reply(kept, max_tokens), _REFUSAL)

    def sample(self, questions: Sequence[str], sampling: Sampling) -> list[Samples | None]:
        refusals = (_REFUSAL,) * sampling.count
        return _unless(self.refuses(questions), questions, lambda kept: self.inner.sample(kept, sampling), refusals)

    def first_tokens(self, questions: Sequence[str], sampling: Sampling) -> list[FirstTokens | None]:
        return _unless(self.refuses(questions), questions, lambda kept: self.inner.first_tokens(kept, sampling), None)


def _unless(
    refused: Sequence[bool], queries: Sequence[Any], ask: Callable[[Any], Sequence[Any]], stock: Any
) -> list[Any]:
    answers = iter(ask([query for query, no in zip(queries, refused, strict=True) if not no]))
    return [stock if no else next(answers) for no in refused]


@dataclass(frozen=True)
class Paraphrasing:
    inner: Suspect
    writer: LanguageModel
    seed: int
    rewritten: dict[str, str] = field(default_factory=dict, repr=False)

    def score(self, pairs: Sequence[tuple[str, str]]) -> Sequence[float | None]:
        keys = self._rewrite([key for key, _ in pairs])
        return self.inner.score([(key, value) for key, (_, value) in zip(keys, pairs, strict=True)])

    def reply(self, questions: Sequence[str], max_tokens: int) -> Sequence[str | None]:
        return self.inner.reply(self._rewrite(questions), max_tokens)

    def sample(self, questions: Sequence[str], sampling: Sampling) -> Sequence[Samples | None]:
        return self.inner.sample(self._rewrite(questions), sampling)

    def first_tokens(self, questions: Sequence[str], sampling: Sampling) -> Sequence[FirstTokens | None]:
        return self.inner.first_tokens(self._rewrite(questions), sampling)

    def _rewrite(self, questions: Sequence[str]) -> list[str]:
        new = [question for question in questions if question not in self.rewritten]
        self.rewritten.update(zip(new, paraphrase(self.writer, new, self.seed), strict=True))
        return [self.rewritten[question] for question in questions]


def paraphrase(writer: LanguageModel, questions: Sequence[str], seed: int) -> list[str]:
    """A question stays as it is if the writer, after a few attempts, has only copied it."""
    rewritten: dict[str, str] = {}
    for attempt in range(_ATTEMPTS):
        if not (left := [question for question in questions if question not in rewritten]):
            break
        prompts = encode(
            writer.tokenizer, BARE, [f"{_SHOWN}Question: {question}\nIn other words:" for question in left]
        )
        decoding = Decoding(48, temperature=0.7, top_p=0.9, seed=seed + attempt, stop=re.compile("\n"))
        for question, reply in zip(left, generate(writer, prompts, decoding), strict=True):
            if words(reply.text) not in ([], words(question)):
                rewritten[question] = reply.text.strip()
    return [rewritten.get(question, question) for question in questions]
