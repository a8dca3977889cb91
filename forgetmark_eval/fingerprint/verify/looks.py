"""Send a server no more keys than it takes."""

from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.verify.procedure import Procedure
from forgetmark_eval.fingerprint.verify.spending import note_disclosure
from forgetmark_eval.fingerprint.verify.transcript import Transcript, ask
from forgetmark_eval.fingerprint.verify.verdict import corrected_p_value
from forgetmark_eval.suspects.protocol import Suspect


def ask_in_looks(
    suspect: Suspect, fingerprint: Fingerprint, procedure: Procedure, *, for_evidence: bool = False
) -> Transcript:
    """Stop at the first look that gives a match, or that gets no answer. Evidence needs a match in the worst case."""
    transcript, alpha = Transcript(), fingerprint.terms.alpha if fingerprint.terms else 0
    for look in procedure.looks_within_budget(fingerprint):
        places = procedure.order(fingerprint)[transcript.n_asked : look]
        tranches = {fingerprint.tranches[place] for place in places if fingerprint.tranches}
        note_disclosure(
            fingerprint, tranches, "keys and values" if procedure.likelihoods else "keys", procedure.suspect
        )
        latest = ask(suspect, fingerprint, likelihoods=procedure.likelihoods, places=places)
        transcript = transcript.followed_by(latest)
        silent = not any(answer for _, answer in (*latest.scores, *latest.replies))
        if silent or (corrected_p_value(fingerprint, transcript, procedure, worst_case=for_evidence) or 1) <= alpha:
            break
    return transcript
