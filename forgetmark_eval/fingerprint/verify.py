"""Ask whether a suspect carries a fingerprint."""

from typing import Literal

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.file import FingerprintSource, load_fingerprint
from forgetmark_eval.fingerprint.observation import Observation, observe
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.verdict import Verification, judge
from forgetmark_eval.models.loading import ModelSource, load_model
from forgetmark_eval.models.local import LocalSuspect
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.prompts import choose_frame
from forgetmark_eval.models.suspect import Suspect

Access = Literal["gray", "black"]
# What the paper's authors use with their pair files.
_PAIR_FILE_REPLY_TOKENS = 200


def verify(
    suspect: ModelSource,
    fingerprint: FingerprintSource,
    *,
    access: Access = "gray",
    system_prompt: str | None = None,
    load: LoadOptions | None = None,
) -> Verification:
    """Test a model whose weights we hold. Gray-box access uses likelihoods and replies; black-box, replies alone."""
    if access not in ("gray", "black"):
        raise ForgetMarkError(f"Unknown access {access!r}. Use gray or black.")
    fingerprint = load_fingerprint(fingerprint)
    model = load_model(suspect, load)
    frame = choose_frame(model.tokenizer, fingerprint.frame, system_prompt)
    return examine(
        LocalSuspect(model, frame), fingerprint, likelihoods=access == "gray", exploratory=bool(system_prompt)
    )


def examine(
    suspect: Suspect, fingerprint: Fingerprint, *, likelihoods: bool, exploratory: bool = False
) -> Verification:
    """Test any back end."""
    return judge(fingerprint, question(suspect, fingerprint, likelihoods=likelihoods), exploratory=exploratory)


def question(suspect: Suspect, fingerprint: Fingerprint, *, likelihoods: bool, replies: bool = True) -> Observation:
    limit = fingerprint.terms.reply_tokens if fingerprint.terms else _PAIR_FILE_REPLY_TOKENS
    return observe(suspect, fingerprint.pairs, likelihoods=likelihoods, reply_tokens=limit if replies else None)
