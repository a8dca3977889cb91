"""Run the audits behind the figures page on pythia-70m. Resumable: finished shadows are read from --work."""

import argparse
import json
from pathlib import Path

from forgetmark_eval import audits
from forgetmark_eval.cli.printing import show_result

MODEL = "EleutherAI/pythia-70m"
SWEEP = [(a, 1 - a, 0.5, 0.5) for a in (0.01, 0.05, 0.3)] + [(0.05, 0.95, 0.8, 0.2)]


def sst2(data, rows=1024):
    labels = {"0": "negative", "1": "positive"}
    return {
        "source": str(data / "sst2/train.jsonl"),
        "text": "sentence",
        "label": "label",
        "labels": labels,
        "rows": rows,
    }


def stages(deletions, *rows):
    return [{"name": name, "mechanism": name.split("+")[0], "deletions": deletions, "rsd": rsd} for name, rsd in rows]


def configs(data):
    plain = [("lora", None), ("full", None)]
    aligned = ("full+rsd", {"teacher": "lora"})
    by_mean = ("full+rsd, batch mean", {"teacher": "lora", "alignment": "batch-mean"})
    chain = [("lora+rsd", {"teacher": "icul"}), ("full+rsd", {"teacher": "lora+rsd"})]
    sweep = [(f"full+rsd {weights}", {"teacher": "lora", "weights": weights}) for weights in SWEEP]
    topics = {"0": "World", "1": "Sports", "2": "Business", "3": "Science"}
    news = {"source": str(data / "ag_news.jsonl"), "text": "text", "label": "label", "labels": topics, "rows": 192}
    return {
        "100": {"stages": stages(100, *plain, aligned, by_mean), "batches": 2},
        "excess": {"stages": stages(100, *plain, aligned), "data": sst2(data, rows=None)},
        "50": {"stages": stages(50, ("icul", None), *plain, *chain), "batches": 3},
        "controls": {"stages": stages(256, ("none", None), ("retrain", None)), "batches": 1},
        "sweep": {"stages": stages(100, plain[0], *sweep), "batches": 3, "shadows": 0},
        "ag-news": {"stages": stages(16, ("icul", None), *plain, aligned), "batches": 3, "shadows": 5, "data": news},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="Holds sst2/train.jsonl and ag_news.jsonl.")
    parser.add_argument("--work", type=Path, default=Path("runs/audits"))
    parser.add_argument("--scheduler")
    parser.add_argument("--only", nargs="*")
    parser.add_argument("--set", type=json.loads, default={}, help='Config fields, such as {"batches": null}.')
    options = parser.parse_args()
    for name, settings in configs(options.data).items():
        if name in (options.only or [name]):
            config = audits.AuditConfig(**{"model": MODEL, "data": sst2(options.data)} | settings | options.set)
            print(f"\n# {name}", flush=True)
            audit = audits.run_audit(
                config, options.work / name, cache=options.work / "cache", scheduler=options.scheduler
            )
            show_result(audit)


if __name__ == "__main__":
    main()
