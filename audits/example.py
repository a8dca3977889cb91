"""A small audit on generated records, for a first look."""

from pathlib import Path

import numpy as np

from forgetmark_eval.files.sheets import Entry, Sheet
from forgetmark_eval.files.writing import write_text

_RECORDS = 192
_GOODS = ("lamp", "kettle", "tent", "sofa", "radio", "desk", "clock", "drill", "rug", "mirror", "oven", "piano")
_COLOURS = ("red", "blue", "green", "black", "white", "grey", "brown", "yellow")
_CONFIG = """\
model: EleutherAI/pythia-70m
data: {source: orders.csv, text: order, label: outcome}
finetune: {epochs: 8, learning_rate: 5e-5}
shadows: 5
stages:
  - {name: lora, mechanism: lora, deletions: 48}
  - {name: full, mechanism: full, deletions: 48}
  - {name: full+rsd, mechanism: full, deletions: 48, rsd: {teacher: lora}}
"""


def write_example(folder: Path | str) -> Path:
    """Write the data and its config, unless they exist, and return the config's path.

    The outcomes are random, so a model can learn them only by heart.
    """
    random, config, data = np.random.default_rng(0), Path(folder) / "audit.yaml", Path(folder) / "orders.csv"
    rows: list[dict[str, Entry]] = [
        {
            "order": f"Order {number} for a {random.choice(_COLOURS)} {random.choice(_GOODS)}",
            "outcome": str(random.choice(["kept", "returned"])),
        }
        for number in random.choice(range(1000, 10_000), _RECORDS, replace=False)
    ]
    for path, text in ((data, Sheet("Orders", rows).as_csv()), (config, _CONFIG)):
        if not path.exists():
            write_text(path, text)
    return config
