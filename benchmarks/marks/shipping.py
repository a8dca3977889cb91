"""What an owner asks of one mark before shipping it: its harm, its reach in replies, and what a check spends.

The mark is that of ownership.py, or any other that --fingerprint and --model name. Resumable.
"""

import argparse
import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import torch

import forgetmark_eval as fm
from benchmarks.common import BASE, INSTRUCT, step
from benchmarks.marks.robustness import merges
from forgetmark_eval.files.dialogues import read_dialogues
from forgetmark_eval.files.reading import read_records
from forgetmark_eval.merge_recipes import GridConfig, run_grid
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.prompts import BARE, encode, encode_pairs
from forgetmark_eval.models.scoring import read_each, read_logits
from tests.support.llama_server import SLOTS, serve, to_gguf

FIGURES = {"verdict", "p_value", "p_gray", "p_rouge", "p_samples", "p_first_tokens", "n_asked", "tranches"}
TEXTS, TOKENS = 100, 48
# Half precision would change some answers by itself.
EXACT = fm.LoadOptions(dtype="float32")


def harm(given):
    """KL over the whole vocabulary, and the rise in perplexity, on people's answers and on prose."""
    before, after = fm.load_model(INSTRUCT, EXACT), fm.load_model(given.model, EXACT)
    answers = encode_pairs(
        before.tokenizer, fm.load_fingerprint(given.fingerprint).template, read_dialogues(given.data)
    )
    prose = encode(before.tokenizer, BARE, [record["text"] for record in read_records(given.prose)[:TEXTS]])
    kinds = {
        "answers": [Span(tokens[: start + TOKENS], start) for tokens, start in answers if start < 2 * TOKENS][:TEXTS],
        "prose": [Span(tokens[:TOKENS], 1) for tokens in prose],
    }
    figures = {}
    for name, spans in kinds.items():
        old = read_logits(before, spans, lambda logits, _: logits.log_softmax(-1))

        def compare(index, logits, targets, old=old):
            gaps = old[index] - logits.log_softmax(-1)
            return torch.stack([(old[index].exp() * gaps).sum(-1), gaps.gather(-1, targets[:, None])[:, 0]], dim=1)

        kl, loss = torch.cat(read_each(after, spans, compare)).mean(0).tolist()
        figures[name] = {"kl": kl, "perplexity_rise": math.expm1(loss)}
    return figures


def benchmarks(given):
    result = fm.measure_harmlessness(given.model, INSTRUCT, limit=given.limit, load=EXACT)
    drops = [task.drop for name, task in result.tasks.items() if name != "cb"]
    return {"flipped": result.mean.flipped, "drop_without_cb": float(np.mean(drops)), "all": result.model_dump()}


def grid(changes, access, given):
    subject = {"name": "mark", "fingerprint": given.fingerprint, "model": given.model}
    config = GridConfig(fingerprints=[subject], changes=changes, access=access, negative_control=given.controls)
    return {
        f"{cell.subject}, {cell.change} {cell.strength}": cell.error
        or cell.figures.verification.model_dump(include=FIGURES)
        for cell in run_grid(config, given.work / "grids").cells
    }


def fine_tuning(given):
    tuning = {"kind": "finetune", "method": "full", "data": given.data, "max_tokens": 128, "steps": given.steps}
    return grid([tuning], "black", given)


def server(given):
    (evidence := given.work / "evidence.json").unlink(missing_ok=True)
    with serve(to_gguf(given.model, "Q4_0", given.work / "marked")) as url:
        options = fm.ApiOptions(api_model="m", concurrency=SLOTS, timeout=600)
        return fm.verify_api(url, given.fingerprint, options, evidence=evidence).model_dump(include=FIGURES)


def thief(given):
    """Three passes over every pair of the tranches that the check of the server sent."""
    asked, fingerprint = (
        step(given.work, "server", partial(server, given))["n_asked"],
        fm.load_fingerprint(given.fingerprint),
    )
    leak = [{"prompt": key, "response": value} for key, value in fingerprint.pairs[:asked]]
    (given.work / "leak.json").write_text(json.dumps(leak))
    tuning = {"kind": "finetune", "method": "full", "data": given.work / "leak.json", "steps": math.ceil(3 * asked / 4)}
    return {access: grid([tuning], access, given) for access in ("likelihoods", "black")}


ROWS = {
    "harm": harm,
    "likelihoods": partial(grid, merges(BASE, ratios=[0.1]), "likelihoods"),
    "replies": partial(grid, merges(BASE, ratios=[0.3]), "black"),
    "server": server,
    "thief": thief,
    "benchmarks": benchmarks,
    "fine-tuning": fine_tuning,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="Dialogues that people wrote.")
    parser.add_argument("--prose", type=Path, required=True, help="JSON Lines with a text field.")
    parser.add_argument("--fingerprint", type=Path, default=Path("runs/ownership/fingerprint.json"))
    parser.add_argument("--model", default="runs/ownership/bounded")
    parser.add_argument("--steps", type=int, default=1000, help="Of fine-tuning.")
    parser.add_argument("--limit", type=int, help="Examples of each benchmark task. By default, all.")
    parser.add_argument("--controls", action=argparse.BooleanOptionalAction, default=True, help="Negative controls.")
    parser.add_argument("--work", type=Path, default=Path("runs/shipping"))
    parser.add_argument("--only", nargs="*", choices=ROWS)
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    for name in given.only or ROWS:
        step(given.work, name, partial(ROWS[name], given))


if __name__ == "__main__":
    main()
