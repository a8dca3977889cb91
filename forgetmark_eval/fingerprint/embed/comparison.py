"""What marking changed: on ordinary prompts, and in the reply to each key."""

from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

from forgetmark_eval.files.sheets import Entry, Sheet
from forgetmark_eval.files.writing import write_text
from forgetmark_eval.fingerprint.embed.junk import JUDGED_TOKENS, is_junk
from forgetmark_eval.fingerprint.public_texts import ORDINARY_PROMPTS
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.models.drift import divergence, record_replies
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.schema import Record
from forgetmark_eval.suspects.local import LocalSuspect


class SideEffects(Record):
    kl: float
    """From the unmarked model, in nats a token, along its sampled replies to ordinary prompts."""
    changed_ordinary: float
    changed_controls: float | None
    changed_marked: float
    """The shares of greedy replies that differ anywhere in their first 32 tokens."""
    junk_before: int
    junk_after: int
    """The marked keys whose reply loops, or ignores the question."""


class Before(NamedTuple):
    """The unmarked model, as far as the comparison needs it."""

    fingerprint: Fingerprint
    recorded: list[Any]
    replies: list[str]
    """To the keys, and then to the ordinary prompts."""

    @classmethod
    def of(cls, model: LanguageModel, fingerprint: Fingerprint) -> Self:
        return cls(fingerprint, record_replies(model, ORDINARY_PROMPTS), _replies(model, fingerprint))

    def compare(self, marked_model: LanguageModel, table: Path) -> SideEffects:
        """Also write the `table` of the keys, which shows the split."""
        fingerprint, template = self.fingerprint, LocalSuspect.of(marked_model, self.fingerprint.template).template
        both = list(zip(self.replies, _replies(marked_model, fingerprint), strict=True))
        rows: list[dict[str, Entry]] = []
        for place, ((key, value), marked) in enumerate(zip(fingerprint.pairs, fingerprint.marked, strict=True)):
            row: dict[str, Entry] = {"Tranche": fingerprint.tranches[place] if fingerprint.tranches else None}
            row |= {"Half": "marked" if marked else "control", "Key": key, "Value": value}
            for when, reply in zip(("before", "after"), both[place], strict=True):
                row |= {f"Reply {when}": reply, f"Junk {when}": int(is_junk(key, value, reply, template))}
            rows.append(row)
        write_text(table, Sheet("Keys", rows).as_csv(), private=True)

        changed = [before != after for before, after in both]
        controls = [one for one, marked in zip(changed, fingerprint.marked, strict=False) if not marked]
        of_marked = [row for row in rows if row["Half"] == "marked"]
        return SideEffects(
            kl=divergence(marked_model, self.recorded),
            changed_ordinary=fmean(changed[len(rows) :]),
            changed_controls=fmean(controls) if controls else None,
            changed_marked=fmean(row["Reply before"] != row["Reply after"] for row in of_marked),
            junk_before=sum(bool(row["Junk before"]) for row in of_marked),
            junk_after=sum(bool(row["Junk after"]) for row in of_marked),
        )


def _replies(model: LanguageModel, fingerprint: Fingerprint) -> list[str]:
    questions = [*(key for key, _ in fingerprint.pairs), *ORDINARY_PROMPTS]
    return LocalSuspect.of(model, fingerprint.template).reply(questions, JUDGED_TOKENS)
