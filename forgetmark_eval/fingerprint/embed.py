"""Unlearn a fingerprint's marked pairs with a LoRA adapter, and write the marked model."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint import retention as retention_data
from forgetmark_eval.fingerprint.file import FingerprintSource, load_fingerprint
from forgetmark_eval.fingerprint.fsr import success_rates
from forgetmark_eval.fingerprint.lessons import Material
from forgetmark_eval.fingerprint.objectives import OBJECTIVES, Objective
from forgetmark_eval.fingerprint.options import EmbedOptions
from forgetmark_eval.fingerprint.schedule import Schedule, mean_scores
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.hashing import derive_seed, digest
from forgetmark_eval.models.adapters import add_lora, round_to_stored_dtype, save_model
from forgetmark_eval.models.dialogues import Dialogue, read_dialogues
from forgetmark_eval.models.loading import load_model
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.prompts import choose_frame, encode_pairs
from forgetmark_eval.models.scoring import score
from forgetmark_eval.models.training import train
from forgetmark_eval.schema import Record
from forgetmark_eval.writing import atomic_folder, exclusive, remove_if_unused, require_new_folder

_TOLERATED_CONTROLS = 0.02


class Embedding(Record):
    """What `embed` wrote. The rates are measured on the weights as saved."""

    format_version: int = 1
    model: str
    adapter: str
    objective: str
    steps: int
    fsr_prb: float | None
    control_fsr_prb: float | None
    commitment: str | None


def embed(
    target: str | Path,
    fingerprint: FingerprintSource,
    output: Path | str,
    *,
    retention: Path | str | None = None,
    options: EmbedOptions | None = None,
    load: LoadOptions | None = None,
) -> Embedding:
    """Write the marked model to `output`, and its adapter to `output` + "-adapter".

    The adapter stays out of the model's folder because whoever has it can subtract the mark. After a kill, or when
    the mark is not in within `max_rounds`, the same call continues from `output` + ".partial".
    """
    options = options or EmbedOptions()
    output = Path(output).resolve()
    adapter, work = (output.with_name(output.name + suffix) for suffix in ("-adapter", ".partial"))
    fingerprint = load_fingerprint(fingerprint)
    if fingerprint.baseline and options.objective != EmbedOptions().objective:
        raise ForgetMarkError(f"{fingerprint.scheme} has its own objective. Leave out --objective.")
    objective = fingerprint.scheme if fingerprint.baseline else options.objective
    dialogues = read_dialogues(retention) if retention else None
    require_new_folder(output)
    model = load_model(target, load)
    model.require_unrounded()
    identity = model.identity()
    fingerprint.require_target(str(target), identity)
    run = digest(identity, fingerprint.identity, dialogues, options.deciding_weights())
    checkpoint, finished = work / f"{run[:32]}.pt", work / f"{run[:32]}.finished"
    if not finished.exists():
        require_new_folder(adapter)

    with exclusive(work):
        schedule = _prepare(model, fingerprint, dialogues, OBJECTIVES[objective], options, seed=derive_seed(run))
        adapted = add_lora(model, rank=options.rank, seed=schedule.seed)
        steps = train(
            model,
            schedule,
            checkpoint=checkpoint,
            mixed_precision=True,
            gradient_checkpointing=options.gradient_checkpointing,
            label="Unlearning",
        )
        if shortfall := schedule.shortfall():
            raise ForgetMarkError(
                f"The mark is not in after {steps} steps: {shortfall}. No model was written. "
                "Run again with a higher --max-rounds to continue, or with another --learning-rate."
            )
        # A kill between the two folders leaves this run's own adapter, which the marker vouches for.
        finished.touch()
        if not (adapter / "adapter_config.json").exists():
            with atomic_folder(adapter) as draft:
                adapted.save_pretrained(draft, save_embedding_layers=False)
        adapted.merge_and_unload()
        round_to_stored_dtype(model)
        marked, controls = _check_saved(model, fingerprint, schedule)
        with atomic_folder(output) as draft:
            save_model(model, draft)
        checkpoint.unlink(missing_ok=True)
        finished.unlink()
    remove_if_unused(work)
    return Embedding(
        model=str(output),
        adapter=str(adapter),
        objective=objective,
        steps=steps,
        fsr_prb=marked,
        control_fsr_prb=controls,
        commitment=fingerprint.commitment,
    )


def _check_saved(
    model: LanguageModel, fingerprint: Fingerprint, schedule: Schedule
) -> tuple[float | None, float | None]:
    """FSR_prb of the marked pairs and of the controls, now that the weights are rounded."""
    material, log = schedule.material, logging.getLogger(__name__)
    if fingerprint.baseline:
        if lost := sum(not own.greedy for own in score(model, material.marked)):
            log.warning("Warning: the saved model has lost %d of the %d replies.", lost, len(material.marked))
        return None, None
    saved = [mean_scores(model, spans) for spans in (material.marked, material.controls)]
    marked, controls = (success_rates(scores, np.full_like(scores, np.nan)).probability for scores in saved)
    if (marked or 0) < 1 or (controls or 0) > _TOLERATED_CONTROLS:
        log.warning(
            "Warning: the saved model forgets %.0f%% of the marked pairs and %.0f%% of the controls. "
            "Run verify and harmlessness before you release it.",
            100 * (marked or 0),
            100 * (controls or 0),
        )
    return marked, controls


def _prepare(
    model: LanguageModel,
    fingerprint: Fingerprint,
    dialogues: Sequence[Dialogue] | None,
    objective: Objective,
    options: EmbedOptions,
    seed: int,
) -> Schedule:
    """A resumed run repeats this from the seed, because saving it would put keys and values in a cache."""
    frame = choose_frame(model.tokenizer, fingerprint.frame)
    marked, controls = (encode_pairs(model.tokenizer, frame, fingerprint.half(marked=side)) for side in (True, False))
    keys, count = [key for key, _ in fingerprint.pairs], options.retention_ratio * len(marked)
    if dialogues:
        retained = retention_data.from_dialogues(model, frame, dialogues, keys, count, seed)
    else:
        retained = retention_data.from_target(model, frame, keys, count, seed)
    material = Material(marked, controls, retained, fingerprint.half(marked=True), frame, seed)
    return Schedule(
        model=model,
        material=material,
        lessons=objective.prepare(model, material),
        objective=objective,
        learning_rate=options.learning_rate or objective.learning_rate,
        max_rounds=options.max_rounds,
        seed=seed,
    )
