"""Time `forgetmark grid` beside a loop of `mergekit-yaml` and `lm_eval` on the same cells. Run ownership.py first."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml
from common import BASE

import forgetmark_eval as fm

BIN = Path(sys.executable).parent


def command(*words):
    """Seconds, and peak memory in GiB."""
    start = time.perf_counter()
    process = subprocess.Popen([BIN / words[0], *words[1:]], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{words} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def stock_tasks(fingerprint, folder):
    """The same requests as plain lm-eval tasks, so that the loop uses none of our code."""
    rows = [{"prompt": fingerprint.frame.prompt(key), "value": value} for key, value in fingerprint.pairs]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(folder / "pairs.jsonl")},
        "test_split": "train",
    }
    common |= {"doc_to_text": "prompt", "doc_to_target": "value", "target_delimiter": ""}
    decoding = {"until": ["<|im_end|>"], "max_gen_toks": fingerprint.terms.reply_tokens, "do_sample": False}
    for name, own in {
        "scores": {"output_type": "loglikelihood", "metric_list": [{"metric": "acc"}]},
        "replies": {"output_type": "generate_until", "generation_kwargs": decoding},
    }.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | common | own))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ownership", type=Path, default=Path("runs/ownership"))
    parser.add_argument("--access", choices=["likelihoods", "gray"], default="likelihoods")
    parser.add_argument("--methods", nargs="+", default=["task", "ties"])
    parser.add_argument("--ratios", nargs="+", default=["0.25", "0.75"])
    parser.add_argument("--no-loop", action="store_true", help="Measure the grid alone.")
    options = parser.parse_args()
    path, model = options.ownership.resolve() / "fingerprint.json", options.ownership.resolve() / "bounded"
    config = {
        "fingerprints": [{"name": "mine", "fingerprint": str(path), "model": str(model)}],
        "changes": [
            {"kind": "merge", "method": m, "donor": BASE, "ratios": list(options.ratios)} for m in options.methods
        ],
        "access": options.access,
        "negative_control": False,
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "grid.yml").write_text(yaml.safe_dump(config))
        ours, peak = command("forgetmark", "grid", folder / "grid.yml", "-o", folder / "out")
        disk = sum(file.stat().st_size for file in (folder / "out").rglob("*")) / 2**20
        print(json.dumps({"grid_s": ours, "peak_gib": peak, "disk_mib": disk}), flush=True)
        if options.no_loop:
            return
        stock_tasks(fm.load_fingerprint(path), folder)
        tasks, theirs = "scores,replies" if options.access == "gray" else "scores", 0.0
        for recipe in [None, *(folder / "out/recipes").iterdir()]:
            theirs += command("mergekit-yaml", recipe, folder / "merged")[0] if recipe else 0
            arguments = f"pretrained={folder / 'merged' if recipe else model},dtype=float32"
            more = ("--include_path", folder, "--tasks", tasks, "--device", "cpu", "--batch_size", "32")
            theirs += command("lm_eval", "--model_args", arguments, *more)[0]
            shutil.rmtree(folder / "merged", ignore_errors=True)
        print(json.dumps({"loop_s": theirs, "ratio": theirs / ours}))


if __name__ == "__main__":
    main()
