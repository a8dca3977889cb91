"""Train a fingerprint into a loaded model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.dialogues import Dialogue
from forgetmark_eval.fingerprint.embed import retention
from forgetmark_eval.fingerprint.embed.blend import load_blend
from forgetmark_eval.fingerprint.embed.examples import TrainingData
from forgetmark_eval.fingerprint.embed.reasoned import with_reasoning
from forgetmark_eval.fingerprint.embed.schedule import Schedule
from forgetmark_eval.fingerprint.options import EmbedOptions
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.prompts import choose_template, encode_pairs
from forgetmark_eval.models.training.loop import Twin, train
from forgetmark_eval.models.training.lora import add_lora
from forgetmark_eval.models.training.whitening import whiten_adapter

_WHITENING_TEXTS = 256


def train_mark(schedule: Schedule, checkpoint: Path | None = None) -> tuple[Any, int]:
    """PEFT's wrapper, not yet merged, and the number of steps."""
    model, options, seed, whitened = (
        schedule.data.model,
        schedule.options,
        schedule.data.seed,
        schedule.objective.whitened,
    )
    adapt = partial(add_lora, rank=options.rank, seed=seed, upper_mlps=whitened)
    adapted, twin, preconditioners = adapt(model), None, None
    if schedule.blend:
        adapt(schedule.blend)
        twin = Twin(schedule.blend, options.blend)
    if whitened:
        ordinary = [*schedule.data.retention, *schedule.data.controls]
        sample = [
            ordinary[index] for index in np.random.default_rng(seed).permutation(len(ordinary))[:_WHITENING_TEXTS]
        ]
        preconditioners = whiten_adapter(
            model, sample, seed=seed, gradient_checkpointing=options.gradient_checkpointing
        )
    steps = train(
        model,
        schedule,
        checkpoint=checkpoint,
        mixed_precision=True,
        gradient_checkpointing=options.gradient_checkpointing,
        preconditioners=preconditioners,
        twin=twin,
        label="Unlearning",
    )
    if shortfall := schedule.shortfall():
        raise ForgetMarkError(
            f"The mark is not in after {steps} steps: {shortfall}. No model was written. "
            "Run again with a higher --max-rounds, or with another --learning-rate."
        )
    return adapted, steps


def plan_mark(
    model: LanguageModel,
    fingerprint: Fingerprint,
    dialogues: Sequence[Dialogue] | None,
    options: EmbedOptions,
    seed: int,
    load: LoadOptions | None = None,
) -> Schedule:
    """A resumed run repeats this from the seed, because saving it would put keys and values in a cache."""
    template = choose_template(model.tokenizer, fingerprint.template)
    marked, controls = (encode_pairs(model.tokenizer, template, fingerprint.half(marked=one)) for one in (True, False))
    keys, count = [key for key, _ in fingerprint.pairs], options.retention_ratio * len(marked)
    if dialogues:
        retained = retention.from_dialogues(model, template, dialogues, keys, count, seed)
    else:
        retained = retention.from_target(model, template, keys, count, seed)
    data = TrainingData(model, marked, controls, retained, fingerprint.half(marked=True), template, seed)
    if fingerprint.method.has_controls:
        data = with_reasoning(data, fingerprint.half(marked=False), dialogues)
    objective = fingerprint.method.objective(options)
    references = fingerprint.terms.references if fingerprint.terms and objective.blended else ()
    return Schedule(data, objective, options, load_blend(model, references, options.blend, load))
