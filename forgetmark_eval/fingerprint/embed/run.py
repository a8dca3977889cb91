"""Unlearn a fingerprint's marked pairs with a LoRA adapter, and write the marked model."""

import shutil
from pathlib import Path

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.dialogues import read_dialogues
from forgetmark_eval.files.writing import atomic_folder, exclusive, remove_if_unused, require_new_folder
from forgetmark_eval.fingerprint.embed.comparison import Before, SideEffects
from forgetmark_eval.fingerprint.embed.marking import plan_mark, train_mark
from forgetmark_eval.fingerprint.file import FingerprintSource, load_fingerprint
from forgetmark_eval.fingerprint.options import EmbedOptions
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.verify.transcript import ask
from forgetmark_eval.fingerprint.verify.verdict import Verification, judge
from forgetmark_eval.hashing import derive_seed, digest
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.models.loading import load_model
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.signature import identity_as_loaded
from forgetmark_eval.models.training.lora import require_room, round_to_stored_dtype, save_model
from forgetmark_eval.schema import Record
from forgetmark_eval.suspects.local import LocalSuspect
from forgetmark_eval.versions import extension_version

_TOLERATED_CONTROLS = 0.02
_TRACE = 2e-3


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
    licensee: str | None = None
    verifiable: bool = True
    """False if so many controls are forgotten that `verify` finds no mark. Only the signed objective writes that."""
    side_effects: SideEffects | None = None
    keys_table: str | None = None
    """A private CSV file with the reply to each key, before and after."""

    @property
    def headline(self) -> str:
        mark = f"The mark of {self.licensee!r}" if self.licensee else "The mark"
        if self.verifiable and (self.control_fsr_prb or 0) <= _TOLERATED_CONTROLS:
            return f"{mark} is in after {self.steps} steps."
        outcome = "verifies, though" if self.verifiable else "cannot be verified, because"
        return f"{mark} {outcome} {self.control_fsr_prb:.0%} of the controls are forgotten after {self.steps} steps."


def embed(
    target: str | Path,
    fingerprint: FingerprintSource,
    output: Path | str,
    *,
    retention: Path | str | None = None,
    options: EmbedOptions | None = None,
    load: LoadOptions | None = None,
    later_release: bool = False,
) -> Embedding:
    """Unlearn the marked pairs. After a kill, or too few `max_rounds`, the same call goes on from `output`.partial.

    Args:
        target, fingerprint: A model, and the fingerprint that was made for it.
        output: A new folder. The adapter goes to `output`-adapter, because whoever has it can subtract the mark.
        retention: Dialogues on which the model must stay as it is. By default it writes its own.
        options, load: The objective and the training; the device and precision.
        later_release: `target` need not have the fingerprint's weights, but must show a trace of its mark.
    """
    fingerprint, options = load_fingerprint(fingerprint), options or EmbedOptions()
    fingerprint.require_whole()
    output = Path(output).resolve()
    adapter, work = (output.with_name(output.name + suffix) for suffix in ("-adapter", ".partial"))
    objective = (scheme := fingerprint.method).objective(options).name
    dialogues = read_dialogues(retention) if retention else None
    require_new_folder(output)
    model = load_model(target, load, to_train=True)
    model.require_unrounded()
    require_room(model, output)
    identity = identity_as_loaded(target, model, load)
    if not later_release:
        fingerprint.require_target(str(target), identity)
    elif (found := _verify(model, fingerprint)) and (found.p_value or 0) > _TRACE:
        # It may be another licensee's copy, which would then match both.
        raise ForgetMarkError(
            f"{target} shows no trace of this mark. Check that it is the right fingerprint; "
            "if the mark is gone, use --rotate."
        )
    run = (identity, fingerprint.identity, dialogues, options.deciding_weights(), *extension_version(scheme))
    # With the run in its name, it can only replace its own earlier copy.
    table = output.with_name(f"{output.name}-keys-{digest(*run)[:8]}.csv")
    cache = Cache(work, outlasts_upgrades=True)
    # A kill between the two folders leaves an adapter of this run, perhaps from an earlier round.
    has_old_adapter, checkpoint = cache.has_made(adapter, run), cache.path(run, ".pt")

    # A target that is an adapter has finer weights than will be saved.
    round_to_stored_dtype(model)
    with exclusive(work):
        before = Before.of(model, fingerprint)
        schedule = plan_mark(model, fingerprint, dialogues, options, derive_seed(*run), load)
        adapted, steps = train_mark(schedule, checkpoint)
        if has_old_adapter:
            shutil.rmtree(adapter)
        with atomic_folder(adapter) as draft:
            adapted.save_pretrained(draft, save_embedding_layers=False)
            adapted.merge_and_unload()
            round_to_stored_dtype(model)
            schedule.require_in()
            saved = _verify(model, fingerprint)
            verifiable = saved is None or saved.p_value is None or saved.verdict == "match"
            # The paper's objective has no controls, and its model is the result of that experiment.
            if not verifiable and (later_release or objective != "signed"):
                fix = "Use --rotate" if later_release else "Construct a fingerprint whose values the model knows"
                raise ForgetMarkError(f"{target} has lost too many controls to match. No model was written. {fix}.")
            side_effects = before.compare(model, table)
            claim = cache.claim(adapter, run)
        with atomic_folder(output) as draft:
            save_model(model, draft)
        checkpoint.unlink(missing_ok=True)
        claim.unlink()
    remove_if_unused(work)
    return Embedding(
        model=str(output),
        adapter=str(adapter),
        objective=objective,
        steps=steps,
        fsr_prb=saved.fsr_prb if saved else None,
        control_fsr_prb=saved.control_fsr_prb if saved else None,
        commitment=fingerprint.commitment,
        licensee=fingerprint.licensee,
        verifiable=verifiable,
        side_effects=side_effects,
        keys_table=str(table),
    )


def _verify(model: LanguageModel, fingerprint: Fingerprint) -> Verification | None:
    """From likelihoods alone. A scheme with no controls has no such test."""
    if not fingerprint.method.has_controls:
        return None
    suspect = LocalSuspect.of(model, fingerprint.template)
    return judge(fingerprint, ask(suspect, fingerprint, likelihoods=True, replies=False))
