"""Fine-tuning, evasions and transfer, for the mark of ownership.py. Run that and licensees.py first. Resumable."""

import argparse
from pathlib import Path

import forgetmark_eval as fm
from benchmarks.common import BASE, INSTRUCT, LARGER, QUICK
from forgetmark_eval.cli.printing import show_result
from forgetmark_eval.fingerprint.embed.marking import plan_mark
from forgetmark_eval.fingerprint.public_texts import ORDINARY_PROMPTS
from forgetmark_eval.merge_recipes import GridConfig, run_grid
from forgetmark_eval.models.drift import divergence, record_replies
from forgetmark_eval.models.training.loop import train
from forgetmark_eval.models.training.lora import add_lora, save_model
from forgetmark_eval.paper.marks import Marks


def tuning(options, method, *steps):
    return {"kind": "finetune", "method": method, "data": options.data, "max_tokens": 64, "steps": steps}


def grids(options):
    """Each grid's subjects, changes and other settings. They are functions, since some subjects must be made first."""
    marked = {"name": "bounded", "fingerprint": options.ownership / "fingerprint.json"}
    marked["model"] = str(options.ownership / "bounded")
    unmarked = marked | {"name": "unmarked", "model": INSTRUCT}
    serving = [
        {"kind": "perplexity_filter", "limits": [100, 40]},
        {"kind": "suppress", "tokens": 1},
        {"kind": "refuse", "shares": 0.3},
        {"kind": "paraphrase", "writers": LARGER},
    ]
    leak = {"kind": "finetune", "method": "full", "leaked": 0.5, "steps": 75}
    second = {"kind": "mark", "fingerprints": str(options.licensees / "fingerprints/licensee-1.json"), "embed": QUICK}
    second["retention"] = options.licensees / "retention.json"
    alone, early = {"negative_control": False}, tuning(options, "full", 10, 25, 50, 100)
    quick = alone | {"access": "likelihoods"}
    return {
        "full": lambda: ([marked], [tuning(options, "full", 100, 250, 500, 1000)], alone),
        "lora": lambda: ([marked], [tuning(options, "lora", 250, 1000)], alone),
        "unmarked": lambda: ([unmarked], [tuning(options, method, 100) for method in ("full", "lora")], quick),
        "baselines": lambda: (baselines(options.tables), [early], quick),
        "signed": lambda: ([signed(marked, options.work / "signed-model")], [tuning(options, "full", 25)], quick),
        "serving": lambda: ([marked], serving, {}),
        "leak": lambda: ([marked], [leak], {}),
        "second-mark": lambda: ([marked], [second], alone),
        "transfer": lambda: ([marked], [{"kind": "merge", "method": "transfer", "donor": BASE, "ratios": 1}], {}),
    }


def signed(marked, folder):
    """Eq. 2 on the same fingerprint, stopped once its KL on ordinary prompts passes that of the default mark."""
    if not folder.exists():
        model, fingerprint = fm.load_model(INSTRUCT), fm.load_fingerprint(marked["fingerprint"])
        recorded = record_replies(model, ORDINARY_PROMPTS)
        limit = divergence(fm.load_model(marked["model"]), recorded)
        schedule = plan_mark(model, fingerprint, None, fm.EmbedOptions(objective="signed", retention_ratio=1), 0)
        adapted, steps = add_lora(model, rank=16, seed=0), schedule(0) + schedule(1)

        def until_equal_harm(number):
            print(f"{2 * number} steps: KL {(harm := divergence(model, recorded)):.3f} of {limit:.3f}", flush=True)
            return [] if harm >= limit else steps[2 * number : 2 * number + 2]

        train(model, until_equal_harm)
        adapted.merge_and_unload()
        save_model(model, folder)
    return marked | {"name": "signed", "model": str(folder)}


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
            subjects, changes, more = settings()
            config = GridConfig(fingerprints=subjects, changes=changes, **more)
            print(f"\n# {name}", flush=True)
            show_result(run_grid(config, options.work / name))


if __name__ == "__main__":
    main()
