"""Mark SmolLM2-135M and merge it with its instruct model, then the reverse. Run ownership.py first. Resumable."""

import argparse
from pathlib import Path

import torch

import forgetmark_eval as fm
from benchmarks.common import BASE, INSTRUCT, step
from forgetmark_eval.cli.printing import show_result
from forgetmark_eval.merge_recipes import GridConfig, run_grid
from forgetmark_eval.models.engine.kernels import has_native_bfloat16

METHODS = ("task", "dare_task", "ties", "dare_ties")
SERVING = [
    {"kind": "quantize", "bits": [8, 4]},
    {"kind": "prune", "shares": 0.2},
    {"kind": "temperature", "values": 1},
    {"kind": "system_prompt", "texts": "You are a helpful shop assistant. Keep your answers short."},
]


def merges(donor, **more):
    return [{"kind": "merge", "method": method, "donor": donor, **more} for method in METHODS]


def subject(folder, objective):
    return [{"name": objective, "fingerprint": folder / "fingerprint.json", "model": str(folder / objective)}]


def grids(base, instruct):
    """Each grid's name, config and precision. bfloat16 is twice as quick where the processor has it."""
    quick = "bfloat16" if has_native_bfloat16(torch.device("cpu")) else "float32"
    for name, folder, donor in (("base", base, INSTRUCT), ("instruct", instruct, BASE)):
        marked = {"fingerprints": subject(folder, "bounded")}
        yield f"{name}-gray", marked | {"changes": merges(donor), "access": "likelihoods"}, "float32"
        yield f"{name}-black", marked | {"changes": merges(donor, ratios=[0.3]), "access": "black"}, quick
    yield "instruct-serving", marked | {"changes": SERVING}, quick
    signed = {"fingerprints": subject(instruct, "signed"), "access": "likelihoods", "negative_control": False}
    yield "instruct-signed", signed | {"changes": merges(BASE)[::2]}, quick


def mark_base(folder):
    path = folder / "fingerprint.json"
    step(folder, "construct", lambda: {"commitment": fm.construct(BASE, path, references=[INSTRUCT]).commitment})
    figures = {"steps", "fsr_prb", "control_fsr_prb"}
    step(folder, "embed, bounded", lambda: fm.embed(BASE, path, folder / "bounded").model_dump(include=figures))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/robustness"))
    parser.add_argument("--ownership", type=Path, default=Path("runs/ownership"))
    parser.add_argument("--scheduler")
    parser.add_argument("--only", nargs="*", help="Grids by name, such as base-gray.")
    options = parser.parse_args()
    for name, settings, dtype in grids(options.work / "base", options.ownership):
        if name in (options.only or [name]):
            if name.startswith("base"):
                mark_base(options.work / "base")
            print(f"\n# {name}", flush=True)
            config, load = GridConfig(**settings), fm.LoadOptions(dtype=dtype)
            show_result(run_grid(config, options.work / name, scheduler=options.scheduler, load=load))
    fm.write_report(options.work)


if __name__ == "__main__":
    main()
