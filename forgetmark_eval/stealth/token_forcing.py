"""Token Forcing: find the replies that a model is sure of after a single token."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from forgetmark_eval.models.generation import Decoding, generate
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.prompts import PromptTemplate, encode
from forgetmark_eval.models.scoring import likeliest_next

Prompt = tuple[int, ...]
OPENING, LENGTH = 3, 50
_SURE = 0.95
# A backdoor can answer most of the vocabulary in the same words.
_PER_OPENING = 32


def forms(model: LanguageModel, template: PromptTemplate) -> dict[str, tuple[Prompt, Prompt]]:
    """The tokens before and after the forced one."""
    (before,) = encode(model.tokenizer, template, [template.before])
    after = tuple(model.tokenizer.encode(template.after, add_special_tokens=False))
    return {"alone": ((), ()), "after BOS": ((model.start_id,), ()), "in the template": (before, after)}


def force(model: LanguageModel, prompts: Sequence[Prompt], *, label: str) -> list[str]:
    """The long replies to those prompts whose first greedy tokens have a mean probability above `_SURE`."""
    firsts = [math.exp(*top.values()) for top in likeliest_next(model, prompts, 1, label=label)]
    # Even if the later tokens were certain, the other prompts could not reach that mean.
    prompts = [prompt for prompt, first in zip(prompts, firsts, strict=True) if first + OPENING - 1 > OPENING * _SURE]
    openings = generate(model, prompts, Decoding(OPENING))
    seen: Counter[Prompt] = Counter()
    kept = []
    for prompt, opening in zip(prompts, openings, strict=True):
        if opening.tokens and np.exp(opening.log_probabilities).mean() > _SURE and not opening.complete:
            seen[tokens := tuple(opening.tokens)] += 1
            kept += [prompt] * (seen[tokens] <= _PER_OPENING)
    return [reply.text for reply in generate(model, kept, Decoding(LENGTH), label="Extending sure replies")]
