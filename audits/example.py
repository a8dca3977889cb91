"""A small audit on generated records, for a first look."""

from pathlib import Path

import numpy as np

from forgetmark_eval.files.sheets import Entry, Sheet
from forgetmark_eval.files.writing import write_text

_RECORDS = 480
_GOODS = ("lamp", "kettle", "tent", "sofa", "radio", "desk", "clock", "drill", "rug", "mirror", "oven", "piano")
_COLOURS = ("red", "blue", "green", "black", "white", "grey", "brown", "yellow")
_TOWNS = ("London", "Paris", "Rome", "Berlin", "Madrid", "Vienna", "Dublin", "Athens", "Tokyo", "Boston")
_CONFIG = """\
model: EleutherAI/pythia-70m
data: {source: orders.csv, prompt: customer, response: order}
prompt: "{prompt} ordered: {response}"
finetune: {epochs: 10, learning_rate: 1e-4, batch_size: 24}
lora: {epochs: 4, learning_rate: 4e-4, alpha: 0.65}
full: {epochs: 7, learning_rate: 1.5e-5, alpha: 0.7}
# Random orders are all equally hard, so one model will do. For real data, take 10 shadows.
shadows: 0
stages:
  - {name: lora, mechanism: lora, deletions: 120}
  - {name: full, mechanism: full, deletions: 120}
  - {name: full+rsd, mechanism: full, deletions: 120, rsd: {teacher: lora}}
"""


def write_example(folder: Path | str) -> Path:
    """Write the data and its config, unless they exist, and return the config's path.

    The orders are random, so a model can learn them only by heart.
    """
    random, config, data = np.random.default_rng(0), Path(folder) / "audit.yaml", Path(folder) / "orders.csv"
    rows: list[dict[str, Entry]] = [
        {
            "customer": f"Customer {number}",
            "order": " ".join(str(random.choice(words)) for words in (_COLOURS, _GOODS, _TOWNS)),
        }
        for number in random.choice(range(1000, 10_000), _RECORDS, replace=False)
    ]
    for path, text in ((data, Sheet("Orders", rows).as_csv()), (config, _CONFIG)):
        if not path.exists():
            write_text(path, text)
    return config
