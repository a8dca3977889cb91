"""Other answers to the marked keys. Training holds the model to them, which keeps its replies fluent."""

from collections.abc import Iterable

from forgetmark_eval.fingerprint.embed.examples import TrainingData
from forgetmark_eval.fingerprint.embed.junk import JUDGED_TOKENS, is_junk
from forgetmark_eval.fingerprint.statistics.rouge import rouge_l
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.generation import Decoding, generate
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.scoring import likeliest_next

_OPENINGS = 5
_CONSIDERED = 64


def alternative_answers(data: TrainingData) -> list[Span]:
    """For each marked pair, the model's own greedy answer after another likely first word."""
    model, marked = data.model, data.marked
    likely = likeliest_next(model, [span.tokens[: span.start] for span in marked], _CONSIDERED)
    openings = [_other_words(model, span, tokens) for span, tokens in zip(marked, likely, strict=True)]
    prompts = [(*span.tokens[: span.start], token) for span, ids in zip(marked, openings, strict=True) for token in ids]
    # An alternative needs a second token to imitate.
    avoid = [[model.special_ids]] * len(prompts)
    replies = iter(generate(model, prompts, Decoding(JUDGED_TOKENS - 1), avoid=avoid, label="Finding other answers"))
    alternatives = []
    for span, pair, ids in zip(marked, data.pairs, openings, strict=True):
        answer = _best(data, pair, [(token, *next(replies).tokens) for token in ids])
        alternatives.append(Span(span.tokens[: span.start] + answer, span.start))
    return alternatives


def _other_words(model: LanguageModel, span: Span, likely: Iterable[int]) -> list[int]:
    # Some added tokens, such as <think>, are not special, and open no answer either.
    barred = {span.targets[0], *model.special_ids, *model.tokenizer.added_tokens_decoder}
    others = [token for token in likely if token not in barred]
    return sorted(others, key=lambda token: not model.decode([token]).strip().isalnum())[:_OPENINGS]


def _best(data: TrainingData, pair: tuple[str, str], answers: list[tuple[int, ...]]) -> tuple[int, ...]:
    """The least like the value. Junk is least like it of all, and would be a pattern that a thief could look for."""
    (key, value), texts = pair, {answer: data.model.decode(answer) for answer in answers}
    return min(answers, key=lambda one: (is_junk(key, value, texts[one], data.template), rouge_l(value, texts[one])))
