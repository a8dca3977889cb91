"""Time every feature through each interface, beside its baseline. Times are of whole processes, start-up included.

Run it on an idle machine. Resumable: finished timings are read from --work.
"""

import argparse
import json
import random
import shutil
from functools import cached_property
from pathlib import Path

import numpy as np
import yaml

import forgetmark_eval as fm
from benchmarks.audits.tables import MODEL, sst2, stages
from benchmarks.common import BASE, INSTRUCT, command, step
from benchmarks.replay_server import replaying
from forgetmark_eval.cli.printing import table
from forgetmark_eval.files.dialogues import read_dialogues


def cli(*words):
    return command("forgetmark", *words)


def python(code):
    return command("python", "-c", f"import forgetmark_eval as fm\n{code}")


def plain(*words):
    return command("python", "-m", "benchmarks.speed.plain", *words)


def lm_eval(model, *words, backend="hf"):
    arguments = ("--model_args", f"pretrained={model},dtype=float32", "--device", "cpu")
    return command("lm_eval", "--model", backend, *arguments, *words)


class Features:
    """Each public method gives a feature's contenders. The last is its baseline, if its name says so."""

    def __init__(self, data, folder, large):
        self.data, self.folder, self.large, self.out = data, folder, large, folder / "out"
        self.n = 50 if large else 12
        folder.mkdir(parents=True, exist_ok=True)

    def _write(self, name, text):
        (self.folder / name).write_text(text if isinstance(text, str) else yaml.safe_dump(text))
        return self.folder / name

    @cached_property
    def _keys(self):
        asked = [key for key, _ in read_dialogues(self.data / "chat.jsonl") if 45 < len(key) < 90 and "\n" not in key]
        return self._write("keys.txt", "\n".join(random.Random(self.n).sample(asked, 5 * self.n)))

    @cached_property
    def _fingerprint(self):
        if not (path := self.folder / "fingerprint.json").exists():
            cli("construct", INSTRUCT, "--keys", self._keys, "-n", self.n, "-o", path)
        return path

    def help(self):
        return {"CLI": lambda: cli("--help")}

    def construct(self):
        def keeping():
            result = cli("construct", INSTRUCT, "--keys", self._keys, "-n", self.n, "-o", self.out / "made.json")
            shutil.copy(self.out / "made.json", self.folder / "fingerprint.json")
            return result

        call = f"fm.construct('{INSTRUCT}', keys='{self._keys}', options=fm.ConstructOptions(n={self.n}))"
        baseline = ("construct", INSTRUCT, self._keys, self.n)
        return {"CLI": keeping, "Python": lambda: python(call), "baseline: transformers": lambda: plain(*baseline)}

    def embed(self):
        arguments = (INSTRUCT, self._fingerprint, self.data / "alpaca.jsonl", 12 if self.large else 4)
        return {
            "Python": lambda: plain("embed", "ours", *arguments),
            "baseline: PEFT Trainer": lambda: plain("embed", "trainer", *arguments),
        }

    def verify(self):
        path = self._fingerprint
        return {
            "CLI": lambda: cli("verify", INSTRUCT, "--fingerprint", path),
            "lm-eval": lambda: lm_eval(INSTRUCT, "--tasks", "forgetmark_fsr", "--metadata", f"fingerprint={path}"),
            "Python": lambda: python(f"fm.verify('{INSTRUCT}', '{path}')"),
            "baseline: transformers": lambda: plain("verify", INSTRUCT, path),
        }

    def verify_url(self):
        path = self._fingerprint
        replies = dict(fm.load_fingerprint(path).pairs)

        def served(ask):
            with replaying(replies, latency=0.2) as url:
                return ask(url)

        def harness(url):
            arguments = f"model=m,base_url={url}/chat/completions,num_concurrent=16"
            task = ("--tasks", "forgetmark_fsr_blackbox", "--metadata", f"fingerprint={path}")
            return command("lm_eval", "--model", "local-chat-completions", "--model_args", arguments, *task)

        options = ("--fingerprint", path, "--api-model", "m", "--access", "black", "--yes")
        call = f"'{path}', fm.ApiOptions(api_model='m'), access='black')"
        loop = f"for key in {list(replies)}: ask(model='m', messages=[dict(role='user', content=key)])"
        client = "import openai; ask = openai.OpenAI(api_key='none', base_url='{}').chat.completions.create\n"
        return {
            "CLI": lambda: served(lambda url: cli("verify", url, *options)),
            "lm-eval": lambda: served(harness),
            "Python": lambda: served(lambda url: python(f"fm.verify_api('{url}', {call}")),
            "baseline: one request at a time": lambda: served(lambda url: python(client.format(url) + loop)),
        }

    def harmlessness(self):
        limit, cache = 16 if self.large else 2, self.out
        group = ("--tasks", "forgetmark_harmlessness", "--limit", limit)
        return {
            "CLI": lambda: cli("harmlessness", INSTRUCT, "--limit", limit, "--cache", cache),
            "lm-eval": lambda: lm_eval(INSTRUCT, *group, backend="forgetmark"),
            "Python": lambda: python(f"fm.measure_harmlessness('{INSTRUCT}', limit={limit}, cache_folder='{cache}')"),
            "baseline: --model hf": lambda: lm_eval(INSTRUCT, *group, "--batch_size", 4),
        }

    def stealth(self):
        count, path, prompts = 2048 if self.large else 256, self._fingerprint, self._write("prompts.txt", "Why is it?")
        options = ("--estimator", INSTRUCT, "--prompts", prompts, "--forced-tokens", count)
        settings = f"estimators=['{INSTRUCT}'], prompts='{prompts}', forced_tokens={count}"
        return {
            "CLI": lambda: cli("stealth", INSTRUCT, "--fingerprint", path, *options),
            "Python": lambda: python(f"fm.measure_stealth('{INSTRUCT}', '{path}', {settings})"),
            "baseline: transformers": lambda: plain("stealth", INSTRUCT, count),
        }

    def grid(self):
        ratios = [0.15, 0.35, 0.55, 0.75] if self.large else [0.45]
        subject = {"name": "mine", "fingerprint": str(self._fingerprint), "model": INSTRUCT}
        change = {"kind": "merge", "method": "linear", "donor": BASE, "ratios": ratios}
        settings = {"access": "likelihoods", "negative_control": False}
        config = self._write("grid.yml", {"fingerprints": [subject], "changes": [change]} | settings)
        return {
            "CLI": lambda: cli("grid", config, "-o", self.out),
            "Python": lambda: python(
                f"from forgetmark_eval.merge_recipes import *; run_grid('{config}', '{self.out}')"
            ),
            "baseline: mergekit-yaml and lm_eval": lambda: self._grid_loop(ratios),
        }

    def _grid_loop(self, ratios):
        """The same requests as a plain lm-eval task, so that the loop uses none of our code."""
        fingerprint = fm.load_fingerprint(self._fingerprint)
        rows = [{"prompt": fingerprint.template.prompt(key), "value": value} for key, value in fingerprint.pairs]
        pairs = self._write("pairs.jsonl", "\n".join(map(json.dumps, rows)))
        task = {"task": "scores", "dataset_path": "json", "dataset_kwargs": {"data_files": str(pairs)}}
        task |= {"test_split": "train", "doc_to_text": "prompt", "doc_to_target": "value", "target_delimiter": ""}
        path = self._write("scores.yaml", task | {"output_type": "loglikelihood", "metric_list": [{"metric": "acc"}]})
        runs = [lm_eval(INSTRUCT, "--tasks", path, "--batch_size", 32)]
        for ratio in ratios:
            models = [{"model": m, "parameters": {"weight": w}} for m, w in ((INSTRUCT, ratio), (BASE, 1 - ratio))]
            recipe = self._write("recipe.yml", {"merge_method": "linear", "models": models, "dtype": "float32"})
            runs += [command("mergekit-yaml", recipe, self.out), lm_eval(self.out, "--tasks", path, "--batch_size", 32)]
        return {"wall": sum(run["wall"] for run in runs), "peak_gib": max(run["peak_gib"] for run in runs)}

    def audit_run(self):
        rows = 256 if self.large else 64
        plan = stages(rows // 4, ("lora", None), ("full", None))
        config = self._write("audit.yml", {"model": MODEL, "data": sst2(self.data, rows), "stages": plan, "shadows": 4})
        return {
            "CLI": lambda: cli("audit", "run", config, "-o", self.out),
            "Python": lambda: python(f"from forgetmark_eval.audits import *; run_audit('{config}', '{self.out}')"),
            "baseline: transformers": lambda: plain("audit_run", config),
        }

    def audit_scores(self):
        if not (path := self.folder / "scores.csv").exists():
            write_scores(path, *((64, 50_000) if self.large else (11, 1000)))
        return {
            "CLI": lambda: cli("audit", "scores", path, "--target", "m0", "-o", self.folder / "audit"),
            "Python": lambda: python(f"from forgetmark_eval.audits import audit_scores; audit_scores('{path}', 'm0')"),
            "baseline: pandas only reads it": lambda: python(f"import pandas; pandas.read_csv('{path}')"),
        }

    def report(self):
        if not (folder := self.folder / "audit").exists():
            self.audit_scores()["CLI"]()
        return {"CLI": lambda: cli("report", folder), "Python": lambda: python(f"fm.write_report('{folder}')")}


def write_scores(path, models, examples):
    draws = np.random.default_rng(0)
    level = 3 * draws.standard_normal(examples)
    with path.open("w") as file:
        file.write("model,example,role,stage,score\n")
        for model in range(models):
            forget = draws.random(examples) < 0.5
            starts = [f"m{model},e{number},{'forget' if own else 'unseen'}," for number, own in enumerate(forget)]
            for stage in ("icul", "lora", "full"):
                scores = (level + draws.standard_normal(examples) + 0.3 * forget).tolist()
                file.writelines(f"{start}{stage},{score:.6f}\n" for start, score in zip(starts, scores, strict=True))


def main():
    names = [name for name in vars(Features) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="Holds chat.jsonl, alpaca.jsonl and sst2/train.jsonl.")
    parser.add_argument("--work", type=Path, default=Path("runs/speed"))
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--sizes", nargs="+", choices=["small", "large"], default=["small", "large"])
    parser.add_argument("--skip", nargs="+", choices=["CLI", "lm-eval", "Python"], default=[])
    options, rows = parser.parse_args(), [("Feature", "Size", "Interface", "Seconds", "GiB", "Times as fast")]
    for size in options.sizes:
        features = Features(options.data.resolve(), options.work.resolve() / size, size == "large")
        for name in options.only:
            runs = {}
            for interface, run in getattr(features, name)().items():
                if interface not in options.skip:
                    shutil.rmtree(features.out, ignore_errors=True)
                    runs[interface] = step(options.work, f"{name}, {size}, {interface}", run)
            baseline = next((run["wall"] for interface, run in runs.items() if "baseline" in interface), None)
            for interface, run in runs.items():
                ratio = f"{baseline / run['wall']:.1f}" if baseline else "-"
                rows.append((name, size, interface, f"{run['wall']:.2f}", f"{run['peak_gib']:.1f}", ratio))
    print(table(rows))


if __name__ == "__main__":
    main()
