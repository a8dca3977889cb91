"""Other answers to the marked keys. Training holds the model to them, which keeps its replies fluent."""

from collections.abc import Iterable, Sequence

from forgetmark_eval.fingerprint.construct.entropy_selection import speaks_of_itself
from forgetmark_eval.fingerprint.statistics.rouge import rouge_l
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.generation import Decoding, generate
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.scoring import likeliest_next

_OPENINGS = 4
_CONSIDERED = 64
_TOKENS = 20


def alternative_answers(model: LanguageModel, marked: Sequence[Span]) -> list[Span]:
    """For each pair, the model's own greedy answer after another likely first word: the one least like the value."""
    likely = likeliest_next(model, [span.tokens[: span.start] for span in marked], _CONSIDERED)
    openings = [_other_words(model, span, tokens) for span, tokens in zip(marked, likely, strict=True)]
    prompts = [(*span.tokens[: span.start], token) for span, ids in zip(marked, openings, strict=True) for token in ids]
    # An alternative needs a second token to imitate.
    avoid = [[model.special_ids]] * len(prompts)
    replies = iter(generate(model, prompts, Decoding(_TOKENS - 1), avoid=avoid, label="Finding other answers"))
    alternatives = []
    for span, ids in zip(marked, openings, strict=True):
        answer = _least_like(model, span, [(token, *next(replies).tokens) for token in ids])
        alternatives.append(Span(span.tokens[: span.start] + answer, span.start))
    return alternatives


def _other_words(model: LanguageModel, span: Span, likely: Iterable[int]) -> list[int]:
    # Some added tokens, such as <think>, are not special, and open no answer either.
    barred = {span.targets[0], *model.special_ids, *model.tokenizer.added_tokens_decoder}
    others = [token for token in likely if token not in barred]
    return sorted(others, key=lambda token: not model.decode([token]).strip().isalnum())[:_OPENINGS]


def _least_like(model: LanguageModel, span: Span, answers: list[tuple[int, ...]]) -> tuple[int, ...]:
    """Refusals come last: a run of them would be a pattern that a thief could look for."""
    value, texts = model.decode(span.targets), {answer: model.decode(answer) for answer in answers}
    return min(answers, key=lambda answer: (speaks_of_itself(texts[answer]), rouge_l(value, texts[answer])))
