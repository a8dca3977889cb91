"""What the benchmark scripts share."""

import json
import time
from pathlib import Path

from forgetmark_eval import EmbedOptions
from forgetmark_eval.writing import write_text

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE = "HuggingFaceTB/SmolLM2-135M"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUICK = EmbedOptions(rounds=4, retention_ratio=4)


def timed(function, *arguments, **keywords):
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return result, time.perf_counter() - start


def step(work: Path, name: str, compute):
    """Run one step of a long benchmark unless `work` already has its result, and print that result."""
    path = work / "results" / f"{name.replace('/', '--')}.json"
    if not path.exists():
        result, seconds = timed(compute)
        write_text(path, json.dumps({**result, "seconds": round(seconds, 1)}))
    result = json.loads(path.read_text())
    print(name, json.dumps(result), flush=True)
    return result
