"""The back end for a model whose weights we hold."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

from forgetmark_eval.hashing import derive_seed
from forgetmark_eval.models.generation import Decoding, generate
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.prompts import PromptTemplate, choose_template, encode_pairs, encode_prompts
from forgetmark_eval.models.scoring import likeliest_next, score
from forgetmark_eval.suspects.protocol import FirstTokens, Samples, Sampling, in_samples
from forgetmark_eval.suspects.reasoning import past_own_reasoning


@dataclass(frozen=True)
class LocalSuspect:
    model: LanguageModel
    template: PromptTemplate
    _: KW_ONLY
    temperature: float = 0.0
    quiet: bool = False
    suppressed: int = 0
    """How many of the likeliest tokens may not open a reply."""

    @classmethod
    def of(cls, model: LanguageModel, committed: PromptTemplate | None, system: str | None = None) -> Self:
        """Asked with the committed template if its tokenizer can spell that, and otherwise with its own."""
        template = choose_template(model.tokenizer, committed, system)
        if template is not committed:
            template = past_own_reasoning(cls(model, template, quiet=True), model.tokenizer, template)
        return cls(model, template)

    def score(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        spans = encode_pairs(self.model.tokenizer, self.template, pairs)
        return [result.mean for result in score(self.model, spans, label=None if self.quiet else "Scoring")]

    def reply(self, questions: Sequence[str], max_tokens: int) -> list[str]:
        return self._say(questions, Decoding(max_tokens, self.temperature), draws=1, label="Asking")

    def sample(self, questions: Sequence[str], sampling: Sampling) -> list[Samples | None]:
        """The draws follow from each question, so asking again gives no new chance."""
        seeds = tuple(derive_seed("sample", question, n) for question in questions for n in range(sampling.count))
        decoding = Decoding(sampling.tokens, self.temperature or sampling.temperature, seed=seeds)
        return in_samples(self._say(questions, decoding, draws=sampling.count, label="Sampling"), sampling.count)

    def first_tokens(self, questions: Sequence[str], sampling: Sampling) -> list[FirstTokens]:
        prompts, decode = encode_prompts(self.model.tokenizer, self.template, questions), self.model.decode
        likeliest = likeliest_next(self.model, prompts, self.suppressed + sampling.top_logprobs)
        return [tuple((decode([token]), top[token]) for token in list(top)[self.suppressed :]) for top in likeliest]

    def _say(self, questions: Sequence[str], decoding: Decoding, *, draws: int, label: str) -> list[str]:
        prompts = encode_prompts(self.model.tokenizer, self.template, questions)
        barred = likeliest_next(self.model, prompts, self.suppressed) if self.suppressed else []
        replies = generate(
            self.model,
            [prompt for prompt in prompts for _ in range(draws)],
            replace(decoding, stop=self.template.reply_end),
            avoid=[[ids] for ids in barred for _ in range(draws)] or None,
            label=None if self.quiet else label,
        )
        return [reply.text.strip() for reply in replies]
