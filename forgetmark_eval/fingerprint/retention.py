"""Text on which the marked model must behave as before."""

import logging
from collections.abc import Sequence

import numpy as np

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.examples import QUESTIONS, REQUESTS, TOPICS
from forgetmark_eval.fingerprint.keys import write_lines
from forgetmark_eval.fingerprint.screening import distinct
from forgetmark_eval.hashing import derive_seed
from forgetmark_eval.models.dialogues import Dialogue
from forgetmark_eval.models.frame import BARE, Frame
from forgetmark_eval.models.generation import generate
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.packing import Span
from forgetmark_eval.models.prompts import encode, encode_pairs, encode_prompts
from forgetmark_eval.models.sampling import Decoding

_ANSWER_TOKENS = 24
_PROSE_TOKENS = 48
_USER_ANSWER_TOKENS = 128
_OPENINGS = ("A short history of {}\n\n", "Passage about {}: ", '"Tell me about {}," she said.', "News on {}. ")


def from_dialogues(
    model: LanguageModel, frame: Frame, dialogues: Sequence[Dialogue], keys: Sequence[str], count: int, seed: int
) -> list[Span]:
    """A sample of the user's data, with long answers cut short."""
    order = np.random.default_rng(seed).permutation(len(dialogues))[: 2 * count]
    sample = [dialogues[index] for index in order]
    sample = [sample[index] for index in _unlike(keys, [question for question, _ in sample])]
    spans = [
        Span(tokens[: min(start + _USER_ANSWER_TOKENS, model.context_length)], start)
        for tokens, start in encode_pairs(model.tokenizer, frame, sample)
    ]
    spans = [span for span in spans if span.targets][:count]
    if not spans:
        raise ForgetMarkError("No retention example is usable: each repeats a key or overflows the context.")
    if len(spans) < count:
        logging.getLogger(__name__).warning("Using %d retention examples; the ratio asks for %d.", len(spans), count)
    return spans


def from_target(model: LanguageModel, frame: Frame, keys: Sequence[str], count: int, seed: int) -> list[Span]:
    """The target's own answers to questions and requests, and its own prose.

    Questions like the keys teach it where the mark ends. Prose keeps it unchanged outside the chat template.
    """
    label = "Writing retention data"
    lines = write_lines(model, QUESTIONS, count * 6 // 10, 32, derive_seed(seed, "questions"), label)
    lines += write_lines(model, REQUESTS, count * 2 // 10, 32, derive_seed(seed, "requests"), label)
    prompts = encode_prompts(model.tokenizer, frame, [lines[index] for index in _unlike(keys, lines)])
    spans = _continue(model, prompts, Decoding(_ANSWER_TOKENS, 0.8, 0.9, derive_seed(seed, "answers")), label)

    random = np.random.default_rng(seed)
    openings = [random.choice(_OPENINGS).format(random.choice(TOPICS)).strip(" ") for _ in range(count - len(spans))]
    decoding = Decoding(_PROSE_TOKENS, 1.0, seed=derive_seed(seed, "prose"))
    return spans + _continue(model, encode(model.tokenizer, BARE, openings), decoding, label)


def _continue(model: LanguageModel, prompts: Sequence[tuple[int, ...]], decoding: Decoding, label: str) -> list[Span]:
    replies = generate(model, prompts, decoding, label=label)
    pairs = zip(prompts, replies, strict=True)
    return [Span((*prompt, *reply.tokens), len(prompt)) for prompt, reply in pairs if reply.tokens]


def _unlike(keys: Sequence[str], questions: Sequence[str]) -> list[int]:
    """Retaining a near-copy of a key would pull against forgetting it."""
    return [index - len(keys) for index in distinct([*keys, *questions]) if index >= len(keys)]
