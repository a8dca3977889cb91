"""The opening of an audit's report, for a reader who must act on it and is no statistician."""

import csv
from itertools import islice
from pathlib import Path
from typing import Any

from forgetmark_eval.audits.results import Audit
from forgetmark_eval.files.reading import explaining_read, open_text
from forgetmark_eval.files.sheets import Entry, Sheet

_MOST_AT_RISK = 20
_HEADLINES = {
    "leak": "The releases leak which records were deleted.",
    "no_leak_found": "No leak was found.",
    "inconclusive": "This audit cannot say whether the releases leak.",
    None: "This audit was stored without a verdict.",
}
_NEXT_STEPS = {
    "leak": (
        "Do not sign off these deletions as complete, and hold back any release that is not yet out.",
        "Retrain without the deleted records, or unlearn them in another way, and audit the result.",
        "A release that is out keeps its leak, whatever follows it. Start any assessment with the records below.",
    ),
    "no_leak_found": (
        "Decide whether the attacker that is ruled out is weak enough for these data. More records rule out more.",
        "Keep this report with the releases. It covers only the models and records that it names.",
        "Audit each later release together with these, since a pair can leak what neither does alone.",
    ),
    "inconclusive": (
        "Do not sign off these deletions on this audit.",
        "Remove the cause that is given above, and audit again.",
        "Before the next training run, plant canaries, whose result assumes nothing of the records.",
    ),
    None: ("Run the audit again to get one.",),
}
_TERMS = {
    "Unseen record": "One of the same kind as the deleted records, on which no model was trained.",
    "AUC": "How often an attacker, given one deleted and one unseen record, picks the deleted one. 0.5 is a guess.",
    "p-value": "How often releases that leak nothing would look at least this bad. At 0.05 or less, they leak.",
    "95%": "The range that holds the true figure in 19 audits of 20. A corrected range holds for all checks at once.",
    "TPR at 1%": "The share of deleted records that an attacker finds while wrongly accusing 1% of unseen ones.",
    "Epsilon": "The privacy loss of differential privacy. 0 is none, and the true figure may be far above this bound.",
    "Δ": "An attack on how a record's score changes from one release to the next.",
    "Excess": "What an attacker gains in AUC from several releases, over the best single one.",
    "Detectable": "The smallest excess that an audit of this size finds four times in five.",
    "Gain over sum": "The part of the excess that comes from the change between releases, and not from two looks.",
    "Not in the verdict": "This attacker also holds a model from before the deletion, which no unlearning can undo.",
}


def conclusion_of(audit: Audit, folder: Path) -> dict[str, Any]:
    return {
        "verdict": audit.verdict,
        "headline": _HEADLINES[audit.verdict],
        "reason": audit.reason,
        "audited": audit.audited,
        "next_steps": _NEXT_STEPS[audit.verdict],
        "at_risk": _most_at_risk(folder / "risk.csv", several_models=len(audit.targets) > 1),
        "terms": _TERMS,
    }


def _most_at_risk(path: Path, *, several_models: bool) -> Sheet:
    """The table is private, and so may have been left behind."""
    columns = {"example": "Record"} | ({"model": "Model"} if several_models else {})
    columns |= {"stage": "Deleted before", "batch": "Batch"}
    rows: list[dict[str, Entry]] = []
    if path.exists():
        with explaining_read(path), open_text(path) as file:
            found = list(islice(csv.DictReader(file), _MOST_AT_RISK))
        for risk in found:
            row: dict[str, Entry] = {title: risk[name] for name, title in columns.items() if risk.get(name)}
            row["Unseen records that look as deleted"] = f"{float(risk['fpr']):.1%}"
            row["Log odds ratio"] = float(risk["log_ratio"])
            rows.append(row)
    return Sheet("The records most at risk", rows)
