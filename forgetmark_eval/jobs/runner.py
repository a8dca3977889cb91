"""The one job runner: in this process or on Dask, with each result cached by its inputs and our code."""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from pathlib import Path
from typing import Any, NamedTuple

from forgetmark_eval.errors import ForgetMarkError, first_line
from forgetmark_eval.jobs.cache import Cache, Inputs
from forgetmark_eval.progress import progress_bar
from forgetmark_eval.versions import code_version

_CONNECT_SECONDS = 10
# A job takes every core that its process has, and may reuse the models that the last one loaded.
_ONE_AT_A_TIME = threading.RLock()


class Job(NamedTuple):
    inputs: Inputs
    run: Callable[[], Any]
    """Returns JSON data, and can be pickled."""


class Outcome(NamedTuple):
    result: Any = None
    error: str | None = None


def run_jobs(jobs: Sequence[Job], cache: Cache, *, scheduler: str | None = None, label: str | None) -> list[Outcome]:
    """A failed job does not stop the others. It is not cached, so the next run tries it again."""
    paths = [cache.path(job.inputs) for job in jobs]
    distinct = dict(zip(paths, jobs, strict=True))
    outcomes = {path: Outcome(cache.get(job.inputs)) for path, job in distinct.items()}
    waiting = {path: job for path, job in distinct.items() if outcomes[path].result is None}
    if waiting:
        with progress_bar(label, len(waiting), unit="job") as bar:
            here = ((path, _attempt(job.run, code_version())) for path, job in waiting.items())
            for path, outcome in _on_dask(waiting, scheduler) if scheduler else here:
                outcomes[path] = outcome
                if outcome.error is None:
                    cache.put(waiting[path].inputs, outcome.result)
                bar.update()
    return [outcomes[path] for path in paths]


def results_of(jobs: Sequence[Job], cache: Cache, *, label: str | None = None) -> list[Any]:
    """For a caller that needs every result."""
    outcomes = run_jobs(jobs, cache, label=label)
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        raise ForgetMarkError(errors[0])
    return [outcome.result for outcome in outcomes]


def _attempt(run: Callable[[], Any], client_version: str) -> Outcome:
    if code_version() != client_version:
        return Outcome(error="A worker has other code or libraries. Install the same versions there, and restart it.")
    with _ONE_AT_A_TIME:
        try:
            return Outcome(json.loads(json.dumps(run())))
        except ForgetMarkError as error:
            return Outcome(error=str(error))
        except Exception as error:  # noqa: BLE001
            return Outcome(error=f"{type(error).__name__}: {first_line(error)}")


def _on_dask(jobs: dict[Path, Job], scheduler: str) -> Iterator[tuple[Path, Outcome]]:
    try:
        from distributed import Client
    except ImportError:
        raise ForgetMarkError("--scheduler needs Dask: pip install '.[dask]' in a clone.") from None
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except OSError, ValueError:
        raise ForgetMarkError(f"No Dask scheduler answers at {scheduler}. Check the address.") from None
    with client:
        executor = client.get_executor(pure=False)
        paths = {executor.submit(_attempt, job.run, code_version()): path for path, job in jobs.items()}
        for future in as_completed(paths):
            lost = future.exception()
            yield paths[future], Outcome(error=f"The worker was lost: {first_line(lost)}") if lost else future.result()
