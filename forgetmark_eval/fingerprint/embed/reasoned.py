"""The pairs as they come after the model's own reasoning. A mark that is made only without any does not show there."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from forgetmark_eval.files.dialogues import Dialogue
from forgetmark_eval.fingerprint.embed.examples import TrainingData
from forgetmark_eval.fingerprint.public_texts import ORDINARY_PROMPTS
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.generation import Decoding, generate
from forgetmark_eval.models.prompts import encode

_REASONING_TOKENS = 1024
_HELD_TOKENS = 32
# Questions that are no keys, about which the model is to reason as before: how many, and of how many characters.
_ORDINARY, _ORDINARY_LENGTH = 32, 300
_log = logging.getLogger(__name__)


class _Turn(NamedTuple):
    reasoning: Span
    answer: Span
    """Its start, and the end of the turn if that comes soon."""


def with_reasoning(
    data: TrainingData, controls: Sequence[Dialogue], dialogues: Sequence[Dialogue] | None
) -> TrainingData:
    """Each value once more, after greedy reasoning about its key. The reasoning itself is to stay as it is."""
    if data.template.after_to_reason is None:
        return data
    pairs = [*data.pairs, *controls]
    ordinary = [question for question, _ in dialogues or ()] or ORDINARY_PROMPTS
    short = [question for question in ordinary if len(question) <= _ORDINARY_LENGTH][:_ORDINARY]
    turns = _reason(data, [*(key for key, _ in pairs), *short])
    thoughts = [turn.reasoning if turn else None for turn in turns]
    held = [end for thought in thoughts if thought for end in _ends(thought)]
    held += [turn.answer for turn in turns[len(data.marked) :] if turn and turn.answer.targets]
    plain = [*data.marked, *data.controls]
    spans = {
        place: Span(thought.tokens + span.targets, len(thought.tokens))
        for place, (thought, span) in enumerate(zip(thoughts, plain, strict=False))
        if thought and thought.tokens != span.tokens[: span.start]
    }
    if unfinished := thoughts[: len(pairs)].count(None):
        _log.warning("The reasoning about %d keys does not end, so those are marked only without it.", unfinished)
    marked = [place for place in spans if place < len(data.marked)]
    return data._replace(
        marked=[*data.marked, *(spans[place] for place in marked)],
        pairs=[*data.pairs, *(pairs[place] for place in marked)],
        controls=[*data.controls, *(span for place, span in spans.items() if place >= len(data.marked))],
        retention=[*data.retention, *held],
    )


def _reason(data: TrainingData, questions: Sequence[str]) -> list[_Turn | None]:
    """None where the answer never starts."""
    model, template = data.model, data.template
    texts = [f"{template.before}{question}{template.after_to_reason}" for question in questions]
    prompts = encode(model.tokenizer, template, texts)
    (opening,) = encode(model.tokenizer, template, [template.answer_opening])
    room = (
        model.context_length
        - max(map(len, prompts))
        - max(len(span.targets) for span in (*data.marked, *data.controls))
    )
    eos = model.tokenizer.eos_token_id
    decoding, turns = Decoding(min(_REASONING_TOKENS, room), end_ids=frozenset([eos])), []
    for prompt, reply in zip(prompts, generate(model, prompts, decoding, label="Reasoning"), strict=True):
        said = (*reply.tokens, eos) if reply.complete else tuple(reply.tokens)
        end = next((end for end in range(1, len(said) + 1) if said[:end][-len(opening) :] == opening), 0)
        answer = Span(prompt + said[: end + _HELD_TOKENS], len(prompt) + end)
        turns.append(_Turn(Span(prompt + said[:end], len(prompt)), answer) if end else None)
    return turns


def _ends(thought: Span) -> list[Span]:
    """How the reasoning starts and how it closes. Logits for all of it would take gigabytes."""
    start, last = thought.start, len(thought.tokens) - _HELD_TOKENS
    if last <= start + _HELD_TOKENS:
        return [thought]
    return [Span(thought.tokens[: start + _HELD_TOKENS], start), Span(thought.tokens, last)]
