"""Mark SmolLM2-135M and merge it with its instruct model, then the reverse. Run ownership.py first. Resumable."""

import argparse
from functools import partial
from pathlib import Path

from common import BASE, INSTRUCT, step

import forgetmark_eval as fm
from forgetmark_eval.cli.printing import print_result
from forgetmark_eval.merge_recipes import GridConfig, run_grid

METHODS = ("task", "dare_task", "ties", "dare_ties")
SERVING = [
    {"kind": "quantize", "bits": [8, 4]},
    {"kind": "prune", "shares": 0.2},
    {"kind": "temperature", "values": 1},
    {"kind": "system_prompt", "texts": "You are a helpful shop assistant. Keep your answers short."},
]


def merges(donor, **more):
    return [{"kind": "merge", "method": method, "donor": donor, **more} for method in METHODS]


def grids(base, instruct):
    for name, folder, donor in (("base", base, INSTRUCT), ("instruct", instruct, BASE)):
        bounded, signed = (
            [{"name": objective, "fingerprint": folder / "fingerprint.json", "model": str(folder / objective)}]
            for objective in ("bounded", "signed")
        )
        yield f"{name}-gray", {"fingerprints": bounded, "changes": merges(donor), "access": "likelihoods"}
        yield f"{name}-black", {"fingerprints": bounded, "changes": merges(donor, ratios=[0.3]), "access": "black"}
        alone = {"access": "likelihoods", "negative_control": False}
        yield f"{name}-signed", {"fingerprints": signed, "changes": merges(donor)} | alone
        yield f"{name}-serving", {"fingerprints": bounded, "changes": SERVING}


def mark_base(folder, objective):
    path = folder / "fingerprint.json"
    step(folder, "construct", lambda: {"commitment": fm.construct(BASE, path, references=[INSTRUCT]).commitment})
    embed = partial(fm.embed, BASE, path, folder / objective, options=fm.EmbedOptions(objective=objective))
    step(folder, f"embed, {objective}", lambda: embed().model_dump(include={"steps", "fsr_prb", "control_fsr_prb"}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/robustness"))
    parser.add_argument("--ownership", type=Path, default=Path("runs/ownership"))
    parser.add_argument("--scheduler")
    parser.add_argument("--only", nargs="*", help="Grids by name, such as base-gray.")
    options = parser.parse_args()
    for name, settings in grids(options.work / "base", options.ownership):
        if name in (options.only or [name]):
            if name.startswith("base"):
                mark_base(options.work / "base", settings["fingerprints"][0]["name"])
            print(f"\n# {name}", flush=True)
            print_result(run_grid(GridConfig(**settings), options.work / name, scheduler=options.scheduler), False)
    fm.write_report(options.work)


if __name__ == "__main__":
    main()
