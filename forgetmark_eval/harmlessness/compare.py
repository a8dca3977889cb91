"""Run the suite on a model, and on the same model before it was marked."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.key_lists import read_keys
from forgetmark_eval.files.writing import save_result
from forgetmark_eval.fingerprint.public_texts import ORDINARY_PROMPTS
from forgetmark_eval.harmlessness.definitions import TASKS
from forgetmark_eval.harmlessness.results import Accuracy, Answers, Harmlessness
from forgetmark_eval.harmlessness.suite import Questions
from forgetmark_eval.hashing import digest
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.jobs.runner import Job, results_of
from forgetmark_eval.models.drift import divergence, record_replies
from forgetmark_eval.models.engine.placement import choose_device
from forgetmark_eval.models.loading import load_model
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.signature import content_digest, signature

Question = tuple[Any, Callable[[LanguageModel], Any]]


def measure_harmlessness(
    model: str | Path,
    before: str | Path | None = None,
    *,
    output: Path | str | None = None,
    tasks: Sequence[str] = (),
    limit: int | None = None,
    data: Path | str | None = None,
    prompts: Path | str | None = None,
    cache_folder: Path | str | None = None,
    load: LoadOptions | None = None,
) -> Harmlessness:
    """Run the 18 tasks on `model`, and pair its answers with those of the unmarked model `before`.

    Args:
        output: A folder for harmlessness.json.
        tasks, limit: Some of the tasks, and the first examples of each. By default, all.
        data: Local copies. By default FORGETMARK_DATA, or else the hub.
        prompts: A file of ordinary prompts, for the KL.
        cache_folder: Where answers are kept, by the model's content.
    """
    if unknown := set(tasks) - set(TASKS):
        raise ForgetMarkError(f"Unknown task {min(unknown)}. The tasks are {', '.join(TASKS)}.")
    if limit is not None and limit < 1:
        raise ForgetMarkError("The limit must be at least 1.")
    load, names = load or LoadOptions(), [name for name in TASKS if name in (tasks or TASKS)]
    texts = read_keys(prompts) if prompts else ORDINARY_PROMPTS
    digests = {source: content_digest(source, load) for source in (model, before) if source}
    suite = [Questions(name, limit, data) for name in names]
    asked: list[Question] = [(questions.digest, questions.ask) for questions in suite]
    run = partial(_run, digests, Path(cache_folder or user_cache_path("forgetmark")), load)

    earlier, kl = None, None
    if before and signature(str(model), load).has_same_tokens(signature(str(before), load)):
        *earlier, recorded = run(before, [*asked, (texts, partial(record_replies, prompts=texts))])
        *later, kl = run(model, [*asked, (digest(recorded), partial(divergence, recorded=recorded))])
    else:
        earlier, later = run(before, asked) if before else None, run(model, asked)

    def accuracy(chosen: Sequence[str]) -> Accuracy:
        places = [names.index(name) for name in chosen]
        return Accuracy.of([Answers(*later[p]) for p in places], earlier and [Answers(*earlier[p]) for p in places])

    groups = {task.category: [n for n in TASKS if TASKS[n].category == task.category] for task in TASKS.values()}
    result = Harmlessness(
        model=str(model),
        before=str(before) if before else None,
        limit=limit,
        tasks={name: accuracy([name]) for name in names},
        categories={category: accuracy(members) for category, members in groups.items() if set(members) <= set(names)},
        mean=accuracy(names) if len(names) == len(TASKS) else None,
        partial_mean=accuracy(names) if len(names) < len(TASKS) else None,
        kl=kl,
    )
    if output:
        save_result(result, Path(output, "harmlessness.json"))
    return result


def _run(
    digests: dict[str | Path, str], folder: Path, load: LoadOptions, source: str | Path, asked: Sequence[Question]
) -> list[Any]:
    loaded = cache(partial(load_model, source, load))
    device = choose_device(load.device).type
    jobs = [Job((digests[source], device, inputs), partial(lambda ask: ask(loaded()), ask)) for inputs, ask in asked]
    return results_of(jobs, Cache(folder), label=str(source))
