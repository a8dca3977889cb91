"""A small audit on generated records, for a first look."""

import unicodedata
from pathlib import Path

import numpy as np

from forgetmark_eval.files.sheets import Entry, Sheet
from forgetmark_eval.files.writing import write_text

_RECORDS, _WORDS = 480, 4
# Their names are a list of everyday things that comes with Python.
_PICTOGRAPHS = range(0x1F300, 0x1F600)
_CONFIG = """\
model: EleutherAI/pythia-70m
data: {source: interests.csv, prompt: customer, response: interests}
prompt: "{prompt} likes: {response}"
finetune: {epochs: 2, learning_rate: 2e-5, batch_size: 24}
lora: {learning_rate: 2e-4, alpha: 0.7, batch_size: 25}
full: {learning_rate: 1e-5, alpha: 0.6, batch_size: 25}
# This is quick. Ten shadows make every attack stronger.
shadows: 0
stages:
  - {name: lora, mechanism: lora, deletions: 200}
  - {name: full, mechanism: full, deletions: 200}
  - {name: full+rsd, mechanism: full, deletions: 200, rsd: {teacher: lora}}
"""


def write_example(folder: Path | str) -> Path:
    """Write the data and its config, unless they exist, and return the config's path.

    The interests are random, so a model can learn them only by heart.
    """
    random, config, data = np.random.default_rng(0), Path(folder) / "audit.yaml", Path(folder) / "interests.csv"
    words = sorted({word for code in _PICTOGRAPHS for word in unicodedata.name(chr(code)).lower().split()})
    rows: list[dict[str, Entry]] = [
        {"customer": f"Customer {number}", "interests": " ".join(random.choice(words, _WORDS, replace=False))}
        for number in random.choice(range(1000, 10_000), _RECORDS, replace=False)
    ]
    for path, text in ((data, Sheet("Interests", rows).as_csv()), (config, _CONFIG)):
        if not path.exists():
            write_text(path, text)
    return config
