"""Check a long table of scores, and arrange it as one row of stages for each model, run and example."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from forgetmark_eval.errors import ForgetMarkError, first_line
from forgetmark_eval.files.tables import tidy

Floats = NDArray[np.float64]
Indices = NDArray[np.integer]
Mask = NDArray[np.bool_]

COLUMNS = ("model", "example", "role", "stage", "score")
ROLES = ("forget", "unseen", "retain")
UNSEEN = -1
MAX_STAGES = 16
_FORGET, _UNSEEN, _RETAIN = range(3)
_ROLE_CODES = {name: code for code, name in enumerate(ROLES)} | {"holdout": _UNSEEN}
_Refuse = Callable[[np.integer, str], NoReturn]
_BY_ROW = ("model", "run", "example", "deleted", "values")


@dataclass(frozen=True)
class Scores:
    stages: list[str]
    models: list[str]
    runs: list[str]
    examples: list[str]
    model: Indices
    run: Indices
    example: Indices
    deleted: Indices
    """The first stage at which the example was forgotten, or UNSEEN. Examples that are always retained have no row."""
    values: Floats
    """One row for each stage."""

    def take(self, rows: Mask | Indices) -> Self:
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return replace(self, **{name: getattr(self, name).take(rows, axis=-1) for name in _BY_ROW})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        columns: dict[str, Any] = {name: np.hstack([getattr(part, name) for part in parts]) for name in _BY_ROW}
        return replace(parts[0], **columns)

    def without_outliers(self) -> tuple[Self, int]:
        """Clip scores that lie a whole range outside the central 99%. One such would ruin a pooled variance."""
        if not self.values.size:
            return self, 0
        ends = [np.quantile(row, (0.005, 0.995), method="nearest") for row in self.values]
        low, high = np.array(ends).T[..., None]
        reach = np.where(high > low, high - low, np.inf)
        count = int(np.count_nonzero((self.values < low - reach) | (self.values > high + reach)))
        return (replace(self, values=self.values.clip(low - reach, high + reach)) if count else self), count

    @property
    def member(self) -> Mask:
        return self.deleted > UNSEEN


def arrange(frame: pd.DataFrame, source: str = "The table", stage_order: Sequence[str] | None = None) -> Scores:
    frame = tidy(frame, COLUMNS, ["run"], numbers=["score"], source=source)
    if frame.empty:
        raise ForgetMarkError(f"{source} has no rows.")

    def refuse(row: int | np.integer, problem: str) -> NoReturn:
        place = ", ".join(f"{name} {frame[name].iloc[row]}" for name in ("model", "run", "example") if name in frame)
        raise ForgetMarkError(f"{source}: {place} {problem}")

    for name in COLUMNS[:-1]:
        if (empty := frame[name].isna()).any():
            refuse(empty.argmax(), f"has an empty {name}.")
    (model, models), (example, examples), (stage, stages) = (_codes(frame[n]) for n in ("model", "example", "stage"))
    run, runs = _codes(frame["run"]) if "run" in frame else (np.zeros(len(frame), np.int8), [""])
    role, spellings = _codes(frame["role"])
    role = np.array([_ROLE_CODES.get(name.lower(), -1) for name in spellings], np.int8).take(role)
    if (role < 0).any():
        refuse(role.argmin(), f"has the role {frame['role'].iloc[role.argmin()]!r}. Use forget, unseen or retain.")
    if not (finite := np.isfinite(frame["score"].to_numpy())).all():
        refuse(
            finite.argmin(),
            "has a score that is empty, too large, NaN or infinite. Compute log-odds with logsumexp, in float32.",
        )
    if len(stages) > MAX_STAGES:
        raise ForgetMarkError(f"{source} has {len(stages)} stages; the limit is {MAX_STAGES}. Audit fewer at a time.")

    order = _by_stage((model.astype(np.int64) * len(runs) + run) * len(examples) + example, stage, stages, refuse)
    places = _stage_places(stages, stage_order, source)
    order, stages = order[places], [stages[place] for place in places]
    roles = role[order]
    if (changed := _changes_role(roles)).any():
        _blame_stage_order(roles, stages, source)
        refuse(order[0, changed.argmax()], "changes its role. Between stages, only retain can become forget.")
    deleted = np.where(roles[0] == _UNSEEN, UNSEEN, (roles == _RETAIN).sum(axis=0)).astype(np.int8)
    first, values = order[0], frame["score"].to_numpy()[order]
    if len(runs) > 1:
        _require_one_training_set(model[first], example[first], deleted, first, refuse)
    scores = Scores(stages, models, runs, examples, model[first], run[first], example[first], deleted, values)
    return scores.take(deleted < len(stages)) if deleted.max() == len(stages) else scores


def long_table(scores: ArrayLike, forget: ArrayLike, stages: Sequence[str]) -> pd.DataFrame:
    """From (model, example, stage) scores and (model, example) flags. Models and examples are named by their index."""
    try:
        values, flags = np.asarray(scores, dtype=float), np.asarray(forget)
    except (OverflowError, ValueError) as error:
        raise ForgetMarkError(f"Give scores as an array of floats: {first_line(error)}") from None
    if values.ndim != 3 or values.shape != (*flags.shape, len(set(stages))) or not np.isin(flags, (0, 1)).all():
        raise ForgetMarkError(
            "Give scores as (model, example, stage), forget as (model, example) flags, and stage names."
        )
    model, example, stage = np.indices(values.shape, np.int32).reshape(3, -1)
    role = np.where(flags, _FORGET, _UNSEEN).repeat(len(stages))
    role, stage = pd.Categorical.from_codes(role, ROLES), pd.Categorical.from_codes(stage, stages)
    return pd.DataFrame(dict(zip(COLUMNS, (model, example, role, stage, values.ravel()), strict=True)))


def _changes_role(roles: Indices) -> Mask:
    allowed = (roles[1:] == roles[:-1]) | ((roles[:-1] == _RETAIN) & (roles[1:] == _FORGET))
    return np.asarray(~allowed.all(axis=0))


def _blame_stage_order(roles: Indices, stages: list[str], source: str) -> None:
    """Raise if the roles are sound in another order."""
    by_deletions = (roles == _FORGET).sum(axis=1).argsort(kind="stable")
    if not _changes_role(roles[by_deletions]).any():
        raise ForgetMarkError(
            f"{source}: the stages are in the wrong order, since {', '.join(stages)} has examples retained after they "
            f"were forgotten. Name them oldest first, as in --stages {','.join(stages[at] for at in by_deletions)}."
        )


def _stage_places(stages: list[str], stage_order: Sequence[str] | None, source: str) -> list[int]:
    """An order must name every stage, or it could clear a release that was never looked at."""
    if stage_order is None:
        _require_numbers_ascend(stages, source)
        return list(range(len(stages)))
    names = [str(name).strip() for name in stage_order]
    if sorted(names) != sorted(stages):
        raise ForgetMarkError(
            f"{source} has the stages {', '.join(stages)}, and --stages names {', '.join(names)}. "
            "Name each once, oldest first."
        )
    return [stages.index(name) for name in names]


def _require_numbers_ascend(stages: list[str], source: str) -> None:
    """Sorting a table, or a folder's files, puts step10 before step2."""
    numbered = sorted(stages, key=lambda name: [float(number) for number in re.findall(r"\d+", name)])
    alike = len({re.sub(r"\d+", "0", name) for name in stages}) == 1
    if (alike or all(re.match(r"\d+[-_ ]", name) for name in stages)) and numbered != stages:
        raise ForgetMarkError(
            f"{source}: the stages seem to be in the wrong order, since they first appear as {', '.join(stages)}. "
            f"Name them oldest first, as in --stages {','.join(numbered)}."
        )


def _by_stage(keys: Indices, stage: Indices, stages: list[str], refuse: _Refuse) -> Indices:
    """Row numbers, as (stage, observation). `keys` names each row's observation, and is used up."""
    keys *= len(stages)
    keys += stage
    order = keys.argsort(kind="stable")
    keys = keys[order]
    if (twice := keys[1:] == keys[:-1]).any():
        row = order[twice.argmax()]
        refuse(row, f"has duplicate rows for stage {stages[stage[row]]}. A run column tells forget batches apart.")
    keys //= len(stages)
    starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
    del keys
    if (short := (counts := np.diff(starts, append=len(order))) < len(stages)).any():
        rows = order[starts[short.argmax()] :][: counts[short.argmax()]]
        refuse(rows[0], f"has no score for stage {stages[np.setdiff1d(range(len(stages)), stage[rows])[0]]}.")
    return order.reshape(-1, len(stages)).T


def _require_one_training_set(
    model: Indices, example: Indices, deleted: Indices, rows: Indices, refuse: _Refuse
) -> None:
    """An example that another run retains or forgets was trained on, so it must not count as "out"."""
    keys = model.astype(np.int64) * (int(example.max()) + 1) + example
    if (both := np.isin(keys[deleted == UNSEEN], keys[deleted != UNSEEN])).any():
        refuse(rows[deleted == UNSEEN][both.argmax()], "is unseen in one run and trained on in another. Use retain.")


def _codes(column: pd.Series) -> tuple[Indices, list[str]]:
    """Numbered as they first appear."""
    codes = column.array.codes
    seen = pd.unique(codes[np.r_[True, codes[1:] != codes[:-1]]])
    numbers = np.zeros(len(column.array.categories) + 1, codes.dtype)
    numbers[seen] = np.arange(len(seen))
    return numbers.take(codes), np.append(column.array.categories, "")[seen].tolist()
