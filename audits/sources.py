"""Read scores from tables, and from the samples that lm-eval logs."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from forgetmark_eval.audits.provenance import Source
from forgetmark_eval.audits.scores import COLUMNS
from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.reading import read_records
from forgetmark_eval.files.tables import read_table
from forgetmark_eval.hashing import file_digest

_SAMPLES = "samples_forgetmark_audit_*.jsonl"


def read_scores(sources: Path | str | Sequence[Path | str]) -> tuple[pd.DataFrame, str, list[Source]]:
    """One table, a name for it, and its files. A folder stands for the samples that lm-eval wrote below it."""
    paths = [Path(source) for source in ([sources] if isinstance(sources, str | Path) else sources)]
    files = [file for path in paths for file in (_samples_in(path) if path.is_dir() else [path])]
    frames = [_read(file) for file in files]
    read = [
        Source(role="scores", name=str(file), sha256={file.name: file_digest(file)}, records=len(frame))
        for file, frame in zip(files, frames, strict=True)
    ]
    if len(frames) == 1:
        return frames[0], str(paths[0]), read
    return pd.concat(frames, ignore_index=True), "The scores", read


def _samples_in(folder: Path) -> list[Path]:
    # The name ends with the time of the run.
    if files := sorted(folder.rglob(_SAMPLES), key=lambda file: file.name):
        return files
    raise ForgetMarkError(f"{folder} holds no {_SAMPLES}. Run lm_eval with --tasks forgetmark_audit --log_samples.")


def _read(path: Path) -> pd.DataFrame:
    if not path.match(_SAMPLES):
        return read_table(path, COLUMNS, ["run"], numbers=["score"])
    try:
        return pd.DataFrame([sample["doc"] | {"score": float(sample["score"])} for sample in read_records(path)])
    except KeyError, TypeError:
        raise ForgetMarkError(f"{path} lacks the doc or the score of a sample. Run the task again.") from None
    except OverflowError, ValueError:
        raise ForgetMarkError(f"{path} has a score that is too large, or no number. Run the task again.") from None
