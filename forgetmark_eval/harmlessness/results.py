"""Paired differences in accuracy, and what `harmlessness` reports. Imports no torch."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import numpy as np

from forgetmark_eval.schema import Record
from forgetmark_eval.sheets import Cell, Sheet

SUITE_SIZE = 18
_Z = 1.959964


class Answers(NamedTuple):
    correct: list[int]
    chosen: list[int]


class Accuracy(Record):
    """Of one task, or the unweighted mean of several."""

    n: int
    acc: float
    acc_before: float | None = None
    drop: float | None = None
    drop_ci: tuple[float, float] | None = None
    flipped: float | None = None

    @classmethod
    def of(cls, after: Sequence[Answers], before: Sequence[Answers] | None) -> Self:
        count, acc = sum(len(task.correct) for task in after), np.mean([np.mean(task.correct) for task in after])
        if before is None:
            return cls(n=count, acc=acc)
        pairs = list(zip(before, after, strict=True))
        drops = [np.subtract(first.correct, second.correct) for first, second in pairs]
        return cls(
            n=count,
            acc=acc,
            acc_before=np.mean([np.mean(task.correct) for task in before]),
            drop=np.mean([own.mean() for own in drops]),
            drop_ci=paired_interval([(int((own > 0).sum()), int((own < 0).sum()), len(own)) for own in drops]),
            flipped=np.mean([np.not_equal(first.chosen, second.chosen).mean() for first, second in pairs]),
        )

    def cells(self) -> dict[str, Cell]:
        row: dict[str, Cell] = {"Examples": self.n, "Accuracy": self.acc}
        if self.drop is not None:
            row |= {"Before": self.acc_before, "Drop": self.drop, "Drop 95%": self.drop_ci, "Flipped": self.flipped}
        return row


def paired_interval(tasks: Sequence[tuple[int, int, int]]) -> tuple[float, float]:
    """The 95% interval of the mean drop, from each task's (lost, gained, total) examples.

    One imagined loss and one gain, shared among the tasks, keep it valid when few answers change (Bonett and Price).
    """
    lost, gained, total = np.array(tasks, dtype=float).T + np.array([[1], [1], [2]]) / len(tasks)
    drop = (lost - gained) / total
    reach = _Z * math.sqrt((((lost + gained) / total - drop**2) / total).sum()) / len(tasks)
    return max(-1.0, float(drop.mean()) - reach), min(1.0, float(drop.mean()) + reach)


class Harmlessness(Record):
    format: Literal["forgetmark-harmlessness"] = "forgetmark-harmlessness"
    format_version: Literal[1] = 1
    model: str
    before: str | None
    limit: int | None
    tasks: dict[str, Accuracy]
    categories: dict[str, Accuracy]
    """Those whose tasks all ran."""
    mean: Accuracy | None
    """None unless all 18 tasks ran."""
    partial_mean: Accuracy | None
    kl: float | None

    @property
    def notes(self) -> list[str]:
        notes = {
            f"Each task used at most its first {self.limit} examples.": self.limit,
            f"Only {len(self.tasks)} of the {SUITE_SIZE} tasks ran, so this is not the suite's mean.": not self.mean,
            f"KL from the unmarked model on ordinary prompts: {self.kl or 0:.4f} nats a token.": self.kl is not None,
            "The vocabularies differ, so there is no KL.": self.before and self.kl is None,
        }
        return [note for note, applies in notes.items() if applies]

    def rows(self) -> dict[str, Accuracy]:
        means = {f"mean of {name}": row for name, row in self.categories.items()}
        last = self.mean or self.partial_mean
        return self.tasks | means | ({f"mean of {len(self.tasks)} tasks": last} if last else {})

    def sheets(self) -> list[Sheet]:
        return [Sheet("Accuracy", [{"Task": name} | row.cells() for name, row in self.rows().items()])]
