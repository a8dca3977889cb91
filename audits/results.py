"""What an audit reports."""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field

from forgetmark_eval.audits.provenance import Audited
from forgetmark_eval.files.sheets import Entry, Sheet
from forgetmark_eval.files.writing import exclusive, save_result, write_text
from forgetmark_eval.schema import Record

Interval = tuple[float, float]
_BEFORE = " (not in the verdict)"


class Result(Record):
    """One attack. Intervals are 95%. A TPR is None where the FPR is less than one unseen example."""

    auc: float
    auc_ci: Interval
    tpr_at_1pct_fpr: float | None
    tpr_at_1pct_fpr_ci: Interval | None
    tpr_at_0_1pct_fpr: float | None
    tpr_at_0_1pct_fpr_ci: Interval | None
    epsilon_lower_bound: float
    raw_auc: float | None
    """For one score or one difference: the AUC of the value itself. Below 0.5, forgotten examples score lower."""
    n_forget: int
    n_unseen: int
    n_too_few_shadows: int
    reversed: bool = False
    """The fitted attack was surely wrong more often than right, so these figures are for its opposite."""

    def row(self) -> dict[str, Entry]:
        return {
            "AUC": self.auc,
            "AUC 95%": self.auc_ci,
            "TPR at 1%": self.tpr_at_1pct_fpr,
            "TPR at 1%, 95%": self.tpr_at_1pct_fpr_ci,
            "TPR at 0.1%": self.tpr_at_0_1pct_fpr,
            "TPR at 0.1%, 95%": self.tpr_at_0_1pct_fpr_ci,
            "Epsilon at least": self.epsilon_lower_bound,
            "Forget": self.n_forget,
            "Unseen": self.n_unseen,
        }


class JointResult(Result):
    """An attack on several stages at once, compared with attacks on each alone, for the same examples."""

    cohort: str
    before_deletion: bool
    """Whether a stage that it sees still had these examples as training data, which no unlearning can undo."""
    excess: float
    excess_ci: Interval
    detectable_excess: float
    gain_over_sum: float
    gain_over_sum_ci: Interval | None = None
    """Only in stored results. It left out the error of fitting the sum, and so is never shown."""

    def gains(self) -> dict[str, Entry]:
        return {
            "Excess": self.excess,
            "Excess 95%": self.excess_ci,
            "Detectable": self.detectable_excess,
            "Gain over sum": self.gain_over_sum,
        }


class PairResult(JointResult):
    model_config = Record.model_config | {"validate_by_name": True, "serialize_by_alias": True}

    first: str = Field(alias="from")
    to: str
    delta: Result

    @property
    def name(self) -> str:
        return f"{self.first} → {self.to}" + (", deleted in between" if self.cohort == "second" else "")


class Check(Record):
    """One attack, as the gate sees it. An AUC of 0.4 leaks as much as one of 0.6."""

    scope: Literal["batch", "pooled", "run"]
    """One target's batch; several targets or batches together; or one run. A pass needs only the first kind."""
    target: str | None = None
    """None for the mean of all."""
    run: str | None = None
    batches: list[str]
    """Each is named by the stage before which it was deleted."""
    stages: list[str]
    delta: bool
    attack: str
    auc: float
    auc_ci: Interval
    auc_ci_corrected: Interval
    """These hold for all of an audit's checks at once, at 95%."""
    effective_size: float
    n_forget: int
    n_unseen: int

    @property
    def proven(self) -> float:
        """The AUC that the attack, or its opposite, surely reaches."""
        return max(self.auc_ci_corrected[0], 1 - self.auc_ci_corrected[1])

    @property
    def possible(self) -> float:
        """The AUC that the attack, or its opposite, may reach."""
        return max(self.auc_ci[1], 1 - self.auc_ci[0])

    @property
    def view(self) -> str:
        return ("Δ " if self.delta else "") + " → ".join(self.stages)

    @property
    def subject(self) -> str:
        return (self.target or "all targets") + ("" if self.run is None else f", run {self.run}")

    def describe(self, *, corrected: bool = False) -> str:
        level, (low, high) = ("corrected", self.auc_ci_corrected) if corrected else ("95%", self.auc_ci)
        return (
            f"For examples of {self.subject} deleted before {' or '.join(self.batches)}, the {self.attack} attack on "
            f"{self.view} has an AUC of {self.auc:.3f} ({level}: {low:.3f} to {high:.3f})"
        )


class Gate(Record):
    limit: float
    outcome: Literal["pass", "fail", "undecided"]
    reason: str
    examples_needed: int | None = None
    """If undecided: about how many forget examples in each batch, with as many unseen ones, would decide."""

    def row(self) -> dict[str, Entry]:
        return {"Outcome": self.outcome, "Allowed AUC": (1 - self.limit, self.limit), "Reason": self.reason}


class Histogram(Record):
    edges: list[float]
    forget: list[int]
    unseen: list[int]


class Plots(Record):
    curves: dict[str, dict[str, list[tuple[float, float]]]] = Field(default_factory=dict)
    """For each pair, the curves of its cohort."""
    deltas: dict[str, Histogram] = Field(default_factory=dict)


class Utility(Record):
    forget_accuracy: float | None
    retain_accuracy: float | None
    held_out_accuracy: float | None
    seconds: float

    def row(self) -> dict[str, Entry]:
        return {
            "Forget accuracy": self.forget_accuracy,
            "Retain accuracy": self.retain_accuracy,
            "Held-out accuracy": self.held_out_accuracy,
            "Seconds": self.seconds,
        }


class Risk(NamedTuple):
    """One forgotten example, under the attack on several stages at once."""

    model: str
    run: str
    example: str
    log_ratio: float
    fpr: float
    """The share of unseen examples that look at least as much like a member."""
    stage: str
    """The first that was released after its deletion."""
    batch: str


class Control(Record):
    """How well the forget and unseen records are told apart with no model that was trained on either."""

    attack: str
    auc: float
    p_value: float


class CanaryTest(Record):
    count: int
    planted: int
    p_value: float
    epsilon_lower_bound: float
    """At 95%, and a delta of 1e-5."""

    def row(self) -> dict[str, Entry]:
        return {
            "Canaries": self.count,
            "Planted": self.planted,
            "Rank test's p-value": self.p_value,
            "Epsilon at least": self.epsilon_lower_bound,
        }


class Audit(Record):
    format: Literal["forgetmark-audit"] = "forgetmark-audit"
    format_version: Literal[1] = 1
    verdict: Literal["leak", "no_leak_found", "inconclusive"] | None = None
    """None only in an audit that was stored without one."""
    p_value: float | None = None
    auc_ruled_out: float | None = None
    reason: str | None = None
    audited: Audited | None = None
    targets: list[str]
    n_shadows: int
    shadow_free: bool
    stages: dict[str, Result]
    pairs: list[PairResult]
    sequences: list[JointResult]
    checks: list[Check] = Field(default_factory=list)
    untested: list[str] = Field(default_factory=list)
    """What the checks could not see. Any of it rules out a pass."""
    unlike_shadows: dict[str, list[str]] = Field(default_factory=dict)
    """For each target that does not fit its shadows, the stages at which it does not."""
    gate: Gate | None = None
    control: Control | None = None
    canaries: CanaryTest | None = None
    before: Result | None = None
    """The attack on the model from before any deletion."""
    utility: dict[str, Utility] = Field(default_factory=dict)
    notes: list[str]
    plots: Plots
    risks: list[Risk] = Field(default=[], exclude=True, repr=False)
    """Most exposed first. They name deleted examples, so they are saved apart."""

    def joint(self) -> dict[str, JointResult]:
        """By what the attacker sees. Of two stages, the sequence is the pair."""
        joint: dict[str, JointResult] = {pair.name: pair for pair in self.pairs}
        if len({stage for pair in self.pairs for stage in (pair.first, pair.to)}) > 2:
            joint |= {f"all stages, deleted before {result.cohort}": result for result in self.sequences}
        return {name + _BEFORE * result.before_deletion: result for name, result in joint.items()}

    def sheets(self) -> list[Sheet]:
        joint = self.joint()
        deltas = {f"Δ {name}": pair.delta for name, pair in joint.items() if isinstance(pair, PairResult)}
        attacks = (
            ({"the model before deletion" + _BEFORE: self.before} if self.before else {}) | self.stages | joint | deltas
        )
        return [
            Sheet("Attacks", [{"Attacker sees": name} | result.row() for name, result in attacks.items()]),
            Sheet("What combining stages adds", [{"Stages": name} | result.gains() for name, result in joint.items()]),
            Sheet("Other strong checks", self._strongest_checks({result.auc for result in attacks.values()})),
            Sheet("Canaries", [self.canaries.row()] if self.canaries else []),
            Sheet("Utility", [{"Stage": name} | utility.row() for name, utility in self.utility.items()]),
            Sheet("Gate", [self.gate.row()] if self.gate else []),
        ]

    def _strongest_checks(self, shown: set[float]) -> list[dict[str, Entry]]:
        """For each batch on each later stage, unless its AUC is among those `shown` already."""
        groups: dict[tuple[str, str], list[Check]] = {}
        for check in self.checks:
            groups.setdefault((" or ".join(check.batches), check.view), []).append(check)
        rows: list[dict[str, Entry]] = []
        for (batches, view), checks in groups.items():
            best = max(checks, key=lambda check: check.proven)
            if best.auc in shown:
                continue
            shown.add(best.auc)
            alone = [check.auc for check in checks if check.attack.startswith("shadow-free")]
            rows.append(
                {
                    "Deleted before": batches,
                    "Attacker sees": view,
                    "Shadow-free AUC": max(alone, key=lambda auc: abs(auc - 0.5), default=None),
                    "Strongest attack": best.attack,
                    "Of": best.subject,
                    "AUC": best.auc,
                    "AUC 95%": best.auc_ci,
                    "Corrected": best.auc_ci_corrected,
                    "Forget": best.n_forget,
                }
            )
        return rows


def save_audit(audit: Audit, folder: Path | str) -> None:
    """Write audit.json, for `report`, and risk.csv, which only its owner can read."""
    risks = Sheet("Risk", [risk._asdict() for risk in audit.risks])
    with exclusive(Path(folder)):
        write_text(Path(folder, "risk.csv"), risks.as_csv(), private=True)
        save_result(audit, Path(folder, "audit.json"))
