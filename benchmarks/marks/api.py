"""Verify the marked and the unmarked model behind llama.cpp, and behind a failing server.

Run `make llama` and ownership.py first. Resumable.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import lm_eval

import forgetmark_eval as fm
from benchmarks.common import INSTRUCT, step
from benchmarks.replay_server import replaying
from tests.support.llama_server import SLOTS, serve, to_gguf

FIGURES = {"verdict", "p_value", "n_asked", "n_replied", "n_scored"}


def verify(url, path, *, access="black", evidence=None, max_keys=64, **settings):
    options = fm.ApiOptions(api_model="m", **settings)
    return fm.verify_api(url, path, options, access=access, max_keys=max_keys, evidence=evidence).model_dump(
        include=FIGURES
    )


def through_lm_eval(url, path):
    results = lm_eval.simple_evaluate(
        model="local-chat-completions",
        model_args={"model": "m", "base_url": f"{url}/chat/completions", "num_concurrent": SLOTS},
        tasks=["forgetmark_fsr_blackbox"],
        metadata={"fingerprint": str(path)},
    )["results"]["forgetmark_fsr_blackbox"]
    return {name: results[f"{name},none"] for name in FIGURES}


def served(model, kind, stem, path):
    with serve(to_gguf(model, kind, stem)) as url:
        (evidence := Path(f"{stem}-{kind}.json")).unlink(missing_ok=True)
        # An unmarked model would take every key, which is slow. lm-eval sends it them all at Q4_0.
        budget = 64 if model == INSTRUCT else None
        result = verify(url, path, access="gray", evidence=evidence, max_keys=budget, concurrency=SLOTS, timeout=600)
        return result | ({"lm_eval": through_lm_eval(url, path)} if kind == "Q4_0" else {})


def failing(evidence, path):
    """With the replies that llama.cpp gave."""
    with replaying(dict(json.loads(evidence.read_text())["transcript"]["replies"]), failing=0.3) as url:
        return {f"{retries} retries": verify(url, path, retries=retries) for retries in (4, 0)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/api"))
    parser.add_argument("--ownership", type=Path, default=Path("runs/ownership"))
    options = parser.parse_args()
    work, path = options.work, options.ownership / "fingerprint.json"
    work.mkdir(parents=True, exist_ok=True)
    for name, model in (("marked", options.ownership / "bounded"), ("unmarked", INSTRUCT)):
        for kind in ("Q8_0", "Q4_K_M", "Q4_0"):
            step(work, f"{name}, {kind}", partial(served, model, kind, work / name, path))
        step(work, f"{name}, failing", partial(failing, work / f"{name}-Q8_0.json", path))


if __name__ == "__main__":
    main()
