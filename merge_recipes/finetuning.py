"""A thief's fine-tuning run, checked at chosen steps."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.merge_recipes.config import Finetune
from forgetmark_eval.merge_recipes.serving import Served
from forgetmark_eval.models.adapters import add_lora
from forgetmark_eval.models.dialogues import Dialogue, read_dialogues
from forgetmark_eval.models.packing import Span
from forgetmark_eval.models.prompts import encode_pairs
from forgetmark_eval.models.scoring import mean_nll
from forgetmark_eval.models.training import Example, Step, train

CHECKPOINT_STEPS = 200


def training_data(change: Finetune, fingerprint: Fingerprint) -> list[Dialogue]:
    """What leaks is what a check would send first: keys and values of both halves, with no labels."""
    if change.data:
        return read_dialogues(change.data)
    if fingerprint.baseline:
        raise ForgetMarkError(f"Training on leaked pairs would teach {fingerprint.scheme}'s replies. Use data instead.")
    count = math.ceil((change.leaked or 0) * len(fingerprint.pairs))
    return [fingerprint.pairs[place] for place in fingerprint.query_order[:count]]


def finetune(
    served: Served,
    change: Finetune,
    dialogues: Sequence[Dialogue],
    check: Callable[[int, Served], None],
    checkpoint: Path,
) -> None:
    """One run, which calls `check` at each of the chosen steps. If more changes follow, they get a copy."""
    model, spans, last = served.model, _training_spans(served, change, dialogues), max(change.steps)
    ends, random = sorted({*range(0, last, CHECKPOINT_STEPS), *change.steps}), np.random.default_rng(served.seed)
    order = np.concatenate([random.permutation(len(spans)) for _ in range(-(-last * change.batch_size // len(spans)))])
    adapted = add_lora(model, rank=change.rank, seed=served.seed) if change.method == "lora" else None
    if not adapted:
        model.network.requires_grad_(True)

    def snapshot() -> Served:
        network = copy.deepcopy(adapted).merge_and_unload() if adapted else copy.deepcopy(model.network)
        return replace(served, model=replace(model, network=network.requires_grad_(False)))

    def plan(round_number: int) -> Sequence[Step]:
        if (step := ends[round_number]) in change.steps:
            check(step, snapshot() if change.then else served)
        if step == last:
            return []
        end = ends[round_number + 1]
        batches = order[step * change.batch_size : end * change.batch_size].reshape(-1, change.batch_size)
        return [Step([Example(spans[i], mean_nll, 1 / len(own)) for i in own], change.learning_rate) for own in batches]

    worth_saving = checkpoint if last > CHECKPOINT_STEPS else None
    train(model, plan, checkpoint=worth_saving, mixed_precision=True, label="Fine-tuning")


def _training_spans(served: Served, change: Finetune, dialogues: Sequence[Dialogue]) -> list[Span]:
    limit = min(change.max_tokens, served.model.context_length)
    spans = encode_pairs(served.model.tokenizer, served.frame, dialogues)
    if spans := [Span(tokens[:limit], start) for tokens, start in spans if start < min(limit, len(tokens))]:
        return spans
    raise ForgetMarkError(f"No prompt in {change.data or 'the leak'} is shorter than max_tokens. Raise that.")
