"""Time `audit scores` beside pandas reading its file, and one shadow beside a plain transformers loop."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import timed

READ = "import sys, time, pandas; t = time.perf_counter(); pandas.read_csv(sys.argv[1]); print(time.perf_counter() - t)"


def time_scores(folder, models=64, examples=50_000):
    random, path = np.random.default_rng(0), folder / "scores.csv"
    level = 3 * random.standard_normal(examples)
    with path.open("w") as file:
        file.write("model,example,role,stage,score\n")
        for model in range(models):
            forget = random.random(examples) < 0.5
            starts = [f"m{model},e{number},{'forget' if own else 'unseen'}," for number, own in enumerate(forget)]
            for stage in ("icul", "lora", "full"):
                scores = (level + random.standard_normal(examples) + 0.3 * forget).tolist()
                file.writelines(f"{start}{stage},{score:.6f}\n" for start, score in zip(starts, scores, strict=True))
    command = [Path(sys.executable).with_name("forgetmark"), "audit", "scores", path, "--target", "m0", "--json"]
    _, ours = timed(subprocess.run, command, check=True, capture_output=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    reading = float(subprocess.check_output([sys.executable, "-c", READ, path]))
    return {"command_s": ours, "read_csv_s": reading, "ratio": ours / reading, "peak_gib": peak}


def plain_shadow(config, pool):
    """Shuffled, padded batches with logits at every position, as transformers is usually called."""
    import copy

    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(config.model, pad_token="<|endoftext|>", padding_side="right")

    def losses(network, items):
        inputs = tokenizer([f"{text} //" for text, _ in items], return_tensors="pt", padding=True)
        logits = network(**inputs).logits[range(len(items)), inputs.attention_mask.sum(1) - 1]
        labels = torch.tensor([tokenizer.encode(" " + label)[0] for _, label in items])
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none")

    def fit(network, settings, groups, loss):
        optimizer = torch.optim.AdamW(network.parameters(), settings.learning_rate, weight_decay=0, fused=True)
        for _ in range(settings.epochs):
            for batch in torch.randperm(len(groups[0])).split(settings.batch_size):
                loss(losses(network, [group[index] for group in groups for index in batch])).backward()
                torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

    half, size = len(pool) // 2, config.stages[0].deletions
    original = AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float32)
    fit(original, config.finetune, [pool[:half]], torch.mean)
    for stage in config.stages:
        network, settings = copy.deepcopy(original), getattr(config, stage.mechanism)
        if stage.mechanism == "lora":
            network = get_peft_model(network, LoraConfig(r=settings.rank, target_modules="all-linear"))
        weights = torch.tensor([settings.alpha - 1, settings.alpha])
        fit(network, settings, [pool[:size], pool[size : 2 * size]], lambda own, w=weights: own.view(2, -1).mean(1) @ w)
        scored = sorted(pool[: size + 8] + pool[half : half + size], key=lambda item: len(item.text))
        with torch.no_grad():
            for first in range(0, len(scored), 16):
                losses(network, scored[first : first + 16])


def time_shadow(data, folder, rows):
    from audit_tables import MODEL, sst2, stages

    from forgetmark_eval import LoadOptions
    from forgetmark_eval.audits import AuditConfig
    from forgetmark_eval.audits.data import load_dataset
    from forgetmark_eval.audits.shadows import Shadow

    config = AuditConfig(
        model=MODEL, data=sst2(data, rows), stages=stages(48, ("lora", None), ("full", None)), batches=1
    )
    dataset = load_dataset(config.data)
    # The plain loop goes first, since loading a model our way also tunes the allocator.
    _, theirs = timed(plain_shadow, config, dataset.items)
    _, ours = timed(Shadow(config, dataset.items, dataset.labels, 0, "", folder, LoadOptions(dtype="float32")))
    return {"ours_s": ours, "plain_s": theirs, "ratio": theirs / ours}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="Holds sst2/train.jsonl. Without it, only `audit scores` is timed.")
    parser.add_argument("--rows", type=int, default=256, help="The pool, of which a shadow trains on half.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print("audit scores", json.dumps(time_scores(Path(folder))), flush=True)
        if options.data:
            print("one shadow", json.dumps(time_shadow(options.data, Path(folder), options.rows)))


if __name__ == "__main__":
    main()
