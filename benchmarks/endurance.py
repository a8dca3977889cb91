"""Fine-tuning, evasions and transfer, for the mark of ownership.py. Run that and licensees.py first. Resumable."""

import argparse
from pathlib import Path

from common import BASE, INSTRUCT, LARGER, QUICK

import forgetmark_eval as fm
from forgetmark_eval.cli.printing import print_result
from forgetmark_eval.merge_recipes import GridConfig, run_grid
from forgetmark_eval.paper.marks import Marks


def tuning(options, method, *steps):
    return {"kind": "finetune", "method": method, "data": options.data, "max_tokens": 64, "steps": steps}


def grids(options):
    """Each grid's name, and a function that gives its subjects, its changes and whether it has a negative control."""
    marked = {"name": "bounded", "fingerprint": options.ownership / "fingerprint.json"}
    marked["model"] = str(options.ownership / "bounded")
    unmarked = marked | {"name": "unmarked", "model": INSTRUCT}
    serving = [
        {"kind": "perplexity_filter", "limits": [100, 40]},
        {"kind": "suppress", "tokens": 1},
        {"kind": "refuse", "shares": 0.3},
        {"kind": "paraphrase", "writers": LARGER},
    ]
    leak = {"kind": "finetune", "method": "full", "leaked": 0.5, "steps": [25, 75]}
    second = {"kind": "mark", "fingerprints": str(options.licensees / "fingerprints/licensee-1.json"), "embed": QUICK}
    return {
        "full": lambda: ([marked], [tuning(options, "full", 100, 250, 500, 1000)], False),
        "lora": lambda: ([marked], [tuning(options, "lora", 250, 1000)], False),
        "unmarked": lambda: ([unmarked], [tuning(options, method, 100) for method in ("full", "lora")], False),
        "baselines": lambda: (baselines(options.tables), [tuning(options, "full", 10, 25, 50, 100)], False),
        "serving": lambda: ([marked], serving, True),
        "leak": lambda: ([marked], [leak], True),
        "second-mark": lambda: ([marked], [second], False),
        "transfer": lambda: ([marked], [{"kind": "merge", "method": "transfer", "donor": BASE, "ratios": 1}], True),
    }


def baselines(folder):
    marks = Marks(fm.TablesConfig(model=INSTRUCT, tables=[1]), folder / "marks", fm.LoadOptions())
    return [{"name": scheme, **marks.mark(scheme, 100).model_dump()} for scheme in ("if-sft", "chain-hash")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="Chat data to fine-tune on.")
    for name in ("ownership", "licensees", "tables"):
        parser.add_argument(f"--{name}", type=Path, default=Path("runs", name))
    parser.add_argument("--work", type=Path, default=Path("runs/endurance"))
    parser.add_argument("--only", nargs="*", help="Grids by name, such as full.")
    options = parser.parse_args()
    for name, settings in grids(options).items():
        if name in (options.only or [name]):
            subjects, changes, control = settings()
            config = GridConfig(fingerprints=subjects, changes=changes, negative_control=control)
            print(f"\n# {name}", flush=True)
            print_result(run_grid(config, options.work / name), as_json=False)


if __name__ == "__main__":
    main()
