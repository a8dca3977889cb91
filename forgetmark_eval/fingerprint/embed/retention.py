"""Text on which the marked model must behave as before."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.dialogues import Dialogue
from forgetmark_eval.fingerprint.construct.keys import write_lines
from forgetmark_eval.fingerprint.construct.screening import unlike
from forgetmark_eval.fingerprint.embed.quizzes import write_quizzes
from forgetmark_eval.fingerprint.public_texts import QUESTIONS, REQUESTS, TOPICS
from forgetmark_eval.hashing import derive_seed
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.generation import Decoding, continue_prompts
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.prompts import BARE, PromptTemplate, encode, encode_pairs, encode_prompts

_ANSWER_TOKENS = 24
_PROSE_TOKENS = 48
_QUIZ_TOKENS = 3
_USER_ANSWER_TOKENS = 128
_LABEL = "Writing retention data"
_OPENINGS = ("A short history of {}\n\n", "Passage about {}: ", '"Tell me about {}," she said.', "News on {}. ")


def from_dialogues(
    model: LanguageModel,
    template: PromptTemplate,
    dialogues: Sequence[Dialogue],
    keys: Sequence[str],
    count: int,
    seed: int,
) -> list[Span]:
    """A sample of the user's data, with long answers cut short."""
    order = np.random.default_rng(seed).permutation(len(dialogues))[: 2 * count].tolist()
    sample = [dialogues[index] for index in order]
    sample = [sample[index] for index in unlike(keys, [question for question, _ in sample])]
    spans = [
        Span(tokens[: min(start + _USER_ANSWER_TOKENS, model.context_length)], start)
        for tokens, start in encode_pairs(model.tokenizer, template, sample)
    ]
    spans = [span for span in spans if span.targets][:count]
    if not spans:
        raise ForgetMarkError("No retention example is usable: each repeats a key or overflows the context.")
    if len(spans) < count:
        logging.getLogger(__name__).warning("Using %d retention examples; the ratio asks for %d.", len(spans), count)
    return spans


def from_target(
    model: LanguageModel, template: PromptTemplate, keys: Sequence[str], count: int, seed: int
) -> list[Span]:
    """The target's own answers to questions and requests, and its own prose.

    Questions like the keys teach it where the mark ends. Prose and quizzes keep it unchanged outside the chat template.
    """
    answer = partial(continue_prompts, model, label=_LABEL)
    quizzes = count * 3 // 10 if template.chat else 0
    in_template = count - quizzes
    lines = write_lines(model, QUESTIONS, in_template * 6 // 10, 32, derive_seed(seed, "questions"), _LABEL)
    lines += write_lines(model, REQUESTS, in_template * 2 // 10, 32, derive_seed(seed, "requests"), _LABEL)
    # Retaining a near-copy of a key would pull against forgetting it.
    lines = [lines[index] for index in unlike(keys, lines)]
    prompts = encode_prompts(model.tokenizer, template, lines)
    answers = answer(prompts, Decoding(_ANSWER_TOKENS, 0.8, 0.9, derive_seed(seed, "answers")))

    random = np.random.default_rng(seed)
    openings = [
        random.choice(_OPENINGS).format(random.choice(TOPICS)).strip(" ") for _ in range(in_template - len(answers))
    ]
    decoding = Decoding(_PROSE_TOKENS, 1.0, seed=derive_seed(seed, "prose"))
    prose = answer(encode(model.tokenizer, BARE, openings), decoding)

    texts = write_quizzes(lines, [model.decode(span.targets) for span in answers + prose], quizzes, random)
    decoding = Decoding(_QUIZ_TOKENS, 1.0, seed=derive_seed(seed, "quizzes"))
    plain = prose + answer(encode(model.tokenizer, BARE, texts), decoding)
    # In plain text every token is a prediction to keep.
    return answers + [Span(span.tokens, 1) for span in plain]
