"""Time the 18 tasks on `--model forgetmark` beside `--model hf`, in float32. Set FORGETMARK_DATA for local data."""

import argparse
import json
import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from common import INSTRUCT, timed


def evaluate(backend, batch_size, first, count):
    from lm_eval import evaluate
    from lm_eval.api.registry import get_model
    from lm_eval.tasks import TaskManager

    from forgetmark_eval import tasks
    from forgetmark_eval.harmlessness.definitions import TASKS

    lm = get_model(backend)(pretrained=INSTRUCT, dtype="float32", device="cpu", batch_size=batch_size)
    loaded = TaskManager(include_path=tasks.__path__[0], include_defaults=False).load(["forgetmark_harmlessness"])
    samples = {f"forgetmark_{name}": list(range(first, first + count)) for name in TASKS}
    results, seconds = timed(evaluate, lm, loaded, samples=samples, bootstrap_iters=0)
    scores = [reply[0] for own in results["samples"].values() for sample in own for reply in sample["filtered_resps"]]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {
        "seconds": seconds,
        "peak_gib": peak,
        "acc": results["results"]["forgetmark_harmlessness"]["acc,none"],
    }, scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=40)
    parser.add_argument("--count", type=int, default=8, help="Examples of each task.")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 16])
    options, runs = parser.parse_args(), []
    for backend, batch_size in [("forgetmark", 1), *(("hf", size) for size in options.batch_sizes)]:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            runs.append(process.submit(evaluate, backend, batch_size, options.first, options.count).result())
        print(backend, batch_size, json.dumps(runs[-1][0]), flush=True)
    (ours, scores), (best, expected) = runs[0], min(runs[1:], key=lambda run: run[0]["seconds"])
    print(
        json.dumps(
            {
                "ratio": best["seconds"] / ours["seconds"],
                "largest_difference": np.abs(np.subtract(scores, expected)).max(),
            }
        )
    )


if __name__ == "__main__":
    main()
