"""The audited records of all files as one pool, in an order that says nothing of their roles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from forgetmark_eval.audits.attacks.cohorts import FEWEST_EXAMPLES
from forgetmark_eval.audits.published.records import Records, Turns
from forgetmark_eval.audits.scores import UNSEEN, Indices
from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.hashing import digest

MAX_CHARACTERS = 50_000_000


@dataclass(frozen=True)
class Pool:
    forget: Sequence[Records]
    unseen: Records
    records: list[Turns]
    batch: Indices
    """For each record, the first file of `forget` that holds it, or UNSEEN. So a later file may repeat the earlier."""

    @classmethod
    def of(cls, forget: Sequence[Records], unseen: Records) -> Self:
        batches: dict[Turns, int] = {}
        for number, file in enumerate(forget):
            if file.kind != unseen.kind:
                raise ForgetMarkError(f"{file.name} holds {file.kind}, and {unseen.name} {unseen.kind}. Give one kind.")
            batches = dict.fromkeys(file.distinct, number) | batches
        if both := [row.id for row in unseen.rows if row.turns in batches]:
            raise ForgetMarkError(
                f"{len(both)} records of {unseen.name} are among the deleted ones too, such as {both[0]!r}. "
                "They were trained on, so remove them from it."
            )
        if min(len(batches), len(unseen.distinct)) < FEWEST_EXAMPLES:
            raise ForgetMarkError(
                f"There are {len(batches)} distinct deleted records and {len(unseen.distinct)} unseen ones. An audit "
                f"needs {FEWEST_EXAMPLES} of each, and some hundreds to rule much out."
            )
        batches |= dict.fromkeys(unseen.distinct, UNSEEN)
        if sum(len(turn.content) for turns in batches for turn in turns) > MAX_CHARACTERS:
            raise ForgetMarkError(f"The records have over {MAX_CHARACTERS:,} characters. Audit a random sample.")
        records = sorted(batches, key=digest)
        return cls(forget, unseen, records, np.array([batches[turns] for turns in records]))

    def ids(self) -> list[list[str]]:
        """For each record, its ids in its batch's file. It has several if that holds copies."""
        place = {turns: number for number, turns in enumerate(self.records)}
        ids: list[list[str]] = [[] for _ in self.records]
        for number, file in enumerate(self.forget):
            for row in file.rows:
                if self.batch[place[row.turns]] == number:
                    ids[place[row.turns]].append(row.id)
        return ids
