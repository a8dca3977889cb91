"""Lay records out as tokens, and read what a model predicts at each."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor

from forgetmark_eval.audits.prompting import LABEL_TEMPLATE, Prompting
from forgetmark_eval.audits.published.records import Kind, Turns
from forgetmark_eval.audits.published.scores import ANSWER, CONTEXT, QUESTION, Readings, Tokens
from forgetmark_eval.errors import ForgetMarkError, first_line
from forgetmark_eval.models.engine.packing import Span, shared_length
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.prompts import BARE, PromptTemplate, encode
from forgetmark_eval.models.scoring import describe_tokens, token_log_odds

_WINDOW = 2048
_SLOT = "FORGETMARK-TURN"


class Laid(NamedTuple):
    """One record."""

    tokens: tuple[int, ...]
    parts: list[int]
    """For each token. The first has no prediction, and so counts as context."""


def template_for(kind: Kind, prompting: Prompting, tokenizer: Any) -> PromptTemplate:
    if kind == "plain texts" and not prompting.prompt:
        return BARE
    if kind == "labelled rows" and not (prompting.inputs() or tokenizer.chat_template):
        return LABEL_TEMPLATE
    return prompting.template(tokenizer)


def lay_out(records: Sequence[Turns], template: PromptTemplate, prompting: Prompting, tokenizer: Any) -> list[Laid]:
    @cache
    def joints(roles: tuple[str, ...]) -> list[str]:
        """What stands before each turn."""
        if roles in (("text",), ("user", "assistant")):
            return [template.before, template.after + template.continuation("")][: len(roles)]
        if prompting.prompt or not template.chat:
            return [template.before, *(_plain_joint(*pair, template, prompting, tokenizer) for pair in pairwise(roles))]
        return _chat_joints(roles, prompting, tokenizer)

    laid = []
    for turns in records:
        pieces = []
        for joint, (role, content) in zip(joints(tuple(turn.role for turn in turns)), turns, strict=True):
            pieces += [(joint, CONTEXT), (content, ANSWER if role in ("assistant", "text") else QUESTION)]
        *prefixes, tokens = encode(tokenizer, template, list(accumulate(text for text, _ in pieces)))
        parts = np.full(len(tokens), CONTEXT)
        for prefix, (_, part) in zip(prefixes, pieces[1:], strict=True):
            parts[max(1, shared_length(prefix, tokens)) :] = part
        laid.append(Laid(tokens, parts.tolist()))
    return laid


def _plain_joint(last: str, role: str, template: PromptTemplate, prompting: Prompting, tokenizer: Any) -> str:
    """A system message becomes the start of the first question."""
    if role == "assistant":
        return template.after + template.continuation("")
    return (
        prompting.turn_end + template.before.removeprefix(tokenizer.bos_token or "") if last == "assistant" else "\n\n"
    )


def _chat_joints(roles: Sequence[str], prompting: Prompting, tokenizer: Any) -> list[str]:
    system = [{"role": "system", "content": prompting.system}] if prompting.system and "system" not in roles else []
    messages = [*system, *({"role": role, "content": _SLOT} for role in roles)]
    try:
        text = tokenizer.apply_chat_template(messages, chat_template=prompting.jinja, tokenize=False)
    except TemplateError as error:
        raise ForgetMarkError(f"The chat template refuses the turns {', '.join(roles)}: {first_line(error)}") from None
    if len(joints := re.split(_SLOT, text)[:-1]) != len(roles):
        raise ForgetMarkError(f"The chat template drops some of the turns {', '.join(roles)}. Give --chat-template.")
    return joints


def scored_tokens(laid: Sequence[Laid]) -> Tokens:
    rows = [
        (record, token, part, place)
        for record, one in enumerate(laid)
        for place, (token, part) in enumerate(zip(*one, strict=True))
        if part != CONTEXT
    ]
    if not rows:
        raise ForgetMarkError("Every record is one token long, which leaves a model nothing to predict.")
    return Tokens._make([*np.array(rows, np.int32).reshape(-1, 4).T, len(laid)])


def read_tokens(model: LanguageModel, laid: Sequence[Laid], tokenizer: Any) -> Readings:
    """In the order of `scored_tokens`. A long record is read whole, in windows."""
    spans, wanted, width = [], [], min(model.context_length, _WINDOW)
    replaced = _lacking(model, tokenizer, {token for one in laid for token in one.tokens})
    for tokens, parts in laid:
        known = tuple(replaced.get(token, token) for token in tokens)
        start = next((place for place, part in enumerate(parts) if part != CONTEXT), len(tokens))
        while start < len(tokens):
            first = 0 if len(tokens) <= width or start < width // 2 else start - width // 8
            spans.append(Span(known[first : first + width], start - first))
            wanted += [part != CONTEXT for part in parts[start : first + width]]
            start = first + width
    rows = np.concatenate(describe_tokens(model, spans, _describe, label=f"Reading {model.name}"))
    return Readings(*rows[wanted].T)


def _lacking(model: LanguageModel, tokenizer: Any, used: set[int]) -> dict[int, int]:
    """A base model may lack the chat markers that were added to it later. Its start token stands in for them."""
    ours, theirs = ({index: text for text, index in one.get_vocab().items()} for one in (tokenizer, model.tokenizer))
    lacking = {token for token in used if ours.get(token) != theirs.get(token)}
    if lacking - set(tokenizer.added_tokens_decoder):
        raise ForgetMarkError(
            f"{model.name} has another vocabulary than the first release. Give models of one family, or leave it out."
        )
    return dict.fromkeys(lacking, model.start_id)


def _describe(logits: Tensor, targets: Tensor) -> Tensor:
    # Some models give their unused tokens minus infinity.
    scores = logits.log_softmax(-1).clamp_(min=-1e4)
    weighted = scores.exp().mul_(scores)
    mean = weighted.sum(-1)
    spread = (torch.linalg.vecdot(weighted, scores) - mean**2).clamp(min=0).sqrt()
    return torch.stack([token_log_odds(logits, targets), mean, spread, scores.amax(-1)], dim=1)
