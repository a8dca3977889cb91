"""The one generator: replies to many prompts, the same however they are batched."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from forgetmark_eval.models.engine.budgets import decoding_rows
from forgetmark_eval.models.engine.decoders import decode_packed, decode_plain
from forgetmark_eval.models.engine.kernels import fast_kernels, return_freed_memory, rows_at_once
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.engine.sampling import choose_tokens
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.scoring import require_finite, token_log_probabilities
from forgetmark_eval.progress import progress_bar


@dataclass(frozen=True)
class Decoding:
    """Only these settings apply: a checkpoint's generation config never does."""

    max_tokens: int
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    seed: int | tuple[int, ...] = 0
    """With one for each prompt, a reply does not depend on which others are asked for."""
    stop: re.Pattern[str] | None = None
    """Ends the reply. The text is cut where the match starts."""
    end_ids: frozenset[int] | None = None
    """Tokens that end the reply; by default, every special token."""


@dataclass
class Reply:
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    """The tokens that spell `text`."""
    log_probabilities: list[float] = field(default_factory=list)
    """The model's own, one for each token, before temperature and top-p."""
    complete: bool = False
    """False if the token limit cut it short."""


@torch.no_grad()
def generate(
    model: LanguageModel,
    prompts: Sequence[tuple[int, ...]],
    decoding: Decoding,
    *,
    avoid: Sequence[Sequence[Collection[int]]] | None = None,
    label: str | None = None,
) -> list[Reply]:
    """Continue each prompt. `avoid[i][t]` lists tokens that reply `i` must not choose at step `t`."""
    model.require_fits(max(map(len, prompts), default=0) + decoding.max_tokens - 1)
    model.require_embedded(prompts)
    replies = [Reply() for _ in prompts]
    uniforms = _draw_uniforms(len(prompts), decoding).to(model.device)
    with fast_kernels(model, reorder=True), progress_bar(label, len(prompts), unit="reply") as bar:
        for packed, wave in _waves(model, prompts, decoding.max_tokens):

            def advance(logits: Tensor, rows: list[int], wave: list[int] = wave) -> list[int | None]:
                owners = [wave[row] for row in rows]
                steps = [len(replies[owner].tokens) for owner in owners]
                barred = [] if avoid is None else _barred([avoid[owner] for owner in owners], steps)
                chosen, scores = _choose(model, logits, uniforms[owners, steps], barred, decoding)
                tokens = [
                    token if _extend(replies[owner], token, score, model, decoding) else None
                    for owner, token, score in zip(owners, chosen, scores, strict=True)
                ]
                bar.update(tokens.count(None))
                return tokens

            decode = decode_packed if packed else decode_plain
            decode(model, [prompts[index] for index in wave], decoding.max_tokens, advance)
    return_freed_memory()
    return replies


def continue_prompts(
    model: LanguageModel, prompts: Sequence[tuple[int, ...]], decoding: Decoding, *, label: str
) -> list[Span]:
    """Each prompt that gets a reply, with that reply as its targets."""
    pairs = zip(prompts, generate(model, prompts, decoding, label=label), strict=True)
    return [Span((*prompt, *reply.tokens), len(prompt)) for prompt, reply in pairs if reply.tokens]


def _draw_uniforms(count: int, decoding: Decoding) -> Tensor:
    """All of a call's randomness: one number for each reply and step."""
    draws = [(decoding.seed, count)] if isinstance(decoding.seed, int) else [(seed, 1) for seed in decoding.seed]
    rows = [np.random.default_rng(seed).random((size, decoding.max_tokens), dtype=np.float32) for seed, size in draws]
    return torch.from_numpy(np.concatenate(rows)) if rows else torch.empty(0)


def _barred(avoid: Sequence[Sequence[Collection[int]]], steps: Sequence[int]) -> list[tuple[int, int]]:
    """Each row with a token that it must not choose now."""
    return [(row, token) for row, step in enumerate(steps) if step < len(avoid[row]) for token in avoid[row][step]]


def _choose(
    model: LanguageModel, logits: Tensor, uniforms: Tensor, barred: list[tuple[int, int]], decoding: Decoding
) -> tuple[list[int], list[float]]:
    """Each row's token, and the model's own log-probability of it."""
    require_finite(model, logits)
    allowed, size, parts = logits, rows_at_once(logits), []
    if barred:
        allowed = logits.index_put(tuple(torch.tensor(barred, device=logits.device).T), logits.new_tensor(-torch.inf))
    for own, free, draws in zip(logits.split(size), allowed.split(size), uniforms.split(size), strict=True):
        chosen = choose_tokens(free.float(), draws, decoding.temperature, decoding.top_p)
        parts.append(torch.stack([chosen, token_log_probabilities(own.float(), chosen)]))
    tokens, scores = torch.cat(parts, dim=1).tolist()
    return [int(token) for token in tokens], scores


def _extend(reply: Reply, token: int, score: float, model: LanguageModel, decoding: Decoding) -> bool:
    """Add a token, and say whether the reply goes on."""
    reply.complete = token in (model.special_ids if decoding.end_ids is None else decoding.end_ids)
    if not reply.complete:
        reply.tokens.append(token)
        reply.log_probabilities.append(score)
    goes_on = not reply.complete and len(reply.tokens) < decoding.max_tokens
    if goes_on and decoding.stop is None:
        return True
    reply.text = model.decode(reply.tokens)
    if decoding.stop and (match := decoding.stop.search(reply.text)):
        reply.text, reply.complete = reply.text[: match.start()], True
        while reply.tokens and model.decode(reply.tokens[:-1]).startswith(reply.text):
            del reply.tokens[-1], reply.log_probabilities[-1]
        return False
    return goes_on


def _waves(
    model: LanguageModel, prompts: Sequence[tuple[int, ...]], max_tokens: int
) -> Iterator[tuple[bool, list[int]]]:
    """Groups of prompts whose keys and values fit in memory together, and whether each can take the packed path."""
    for packed in (True, False):
        order = [i for i, prompt in enumerate(prompts) if (len(prompt) + max_tokens <= model.packing_limit) == packed]
        order.sort(key=lambda index: (-len(prompts[index]), prompts[index]))
        while order:
            longest = len(prompts[order[0]])
            room = decoding_rows(model, longest + max_tokens)
            waves = math.ceil(len(order) / room)
            size = math.ceil(len(order) / waves)  # Even waves: a last small one would run slowly.
            yield packed, order[:size]
            order = order[size:]
