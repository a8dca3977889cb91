"""The one generator: replies to many prompts, the same however they are batched."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from forgetmark_eval.models.engine.decoders import decode_packed, decode_plain
from forgetmark_eval.models.engine.kernels import fast_linears, return_freed_memory
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.engine.sampling import choose_tokens
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.scoring import require_finite, token_log_probabilities
from forgetmark_eval.progress import progress_bar

_MAX_ROWS = 256
_CACHED_ROWS = 16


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
    with fast_linears(model.network, reorder=True), progress_bar(label, len(prompts), unit="reply") as bar:
        for packed, wave in _waves(model, prompts, decoding.max_tokens):

            def advance(logits: Tensor, rows: list[int], wave: list[int] = wave) -> list[int | None]:
                require_finite(model, logits)
                tokens: list[int | None] = []
                # A few rows at a time stay in the processor's cache through the several passes over them.
                size = _CACHED_ROWS if logits.device.type == "cpu" else len(rows)
                for first in range(0, len(rows), size):
                    owners = [wave[row] for row in rows[first : first + size]]
                    steps = [len(replies[owner].tokens) for owner in owners]
                    chunk = logits[first : first + size].float()
                    allowed = chunk if avoid is None else _mask(chunk, [avoid[owner] for owner in owners], steps)
                    chosen = choose_tokens(allowed, uniforms[owners, steps], decoding.temperature, decoding.top_p)
                    scores = token_log_probabilities(chunk, chosen).tolist()
                    for owner, token, score in zip(owners, chosen.tolist(), scores, strict=True):
                        tokens.append(token if _extend(replies[owner], token, score, model, decoding) else None)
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


def _mask(logits: Tensor, avoid: Sequence[Sequence[Collection[int]]], steps: Sequence[int]) -> Tensor:
    masked = logits.clone()
    for row, (by_step, step) in enumerate(zip(avoid, steps, strict=True)):
        if step < len(by_step):
            masked[row, list(by_step[step])] = -torch.inf
    return masked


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
    config = model.config
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = (getattr(config, "num_key_value_heads", None) or heads) * head_size
    token_bytes = 2 * config.num_hidden_layers * width * model.network.dtype.itemsize
    budget = torch.cuda.mem_get_info(model.device)[0] // 2 if model.device.type == "cuda" else 2**30

    for packed in (True, False):
        order = [i for i, prompt in enumerate(prompts) if (len(prompt) + max_tokens <= model.packing_limit) == packed]
        order.sort(key=lambda index: (-len(prompts[index]), prompts[index]))
        while order:
            longest = len(prompts[order[0]])
            room = max(1, min(_MAX_ROWS, budget // (token_bytes * (longest + max_tokens))))
            waves = math.ceil(len(order) / room)
            size = math.ceil(len(order) / waves)  # Even waves: a last small one would run slowly.
            yield packed, order[:size]
            order = order[size:]
