"""The provider's own unlearning program, as a mechanism."""

import json
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from forgetmark_eval.audits.config import MECHANISMS
from forgetmark_eval.audits.data import Item
from forgetmark_eval.audits.unlearning.mechanisms import Deletion, Mechanism
from forgetmark_eval.audits.unlearning.provider import Provider
from forgetmark_eval.audits.unlearning.releases import Release
from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.writing import write_text
from forgetmark_eval.models.training.lora import save_model

_QUOTED_CHARACTERS = 1500


def run_command(provider: Provider, deletion: Deletion) -> Release:
    """Hand over the original weights and the records, and load the model or adapter that comes back."""
    command, original = provider.recipe.command, provider.restore_original()
    assert command
    # The files are as secret as the original weights, and as large.
    with tempfile.TemporaryDirectory(dir=provider.cache.folder.resolve()) as work:
        paths = {name: Path(work, name) for name in ("model", "output")}
        save_model(original.model, paths["model"])
        provider.unload()
        for name, items in (("forget", deletion.forget), ("retain", deletion.retained(provider))):
            paths[name] = Path(work, f"{name}.jsonl")
            write_text(paths[name], _as_lines(items))
        values = {**paths, "stage": deletion.stage, "seed": deletion.seed % 2**31}
        words = [re.sub(r"\{(\w+)\}", lambda name: str(values.get(name[1], name[0])), word) for word in command.words]
        try:
            ended = subprocess.run(
                words,
                cwd=command.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                check=False,
            )
        except OSError as error:
            raise ForgetMarkError(f"Cannot start the command {words[0]}: {error.strerror}.") from None
        if ended.returncode or not paths["output"].exists():
            said = ended.stdout.decode(errors="replace").strip()[-_QUOTED_CHARACTERS:]
            outcome = f"failed with status {ended.returncode}" if ended.returncode else "wrote no model to {output}"
            raise ForgetMarkError(f"{said}\nThe command {outcome}.".lstrip())
        return provider.open(paths["output"])


def _as_lines(items: Sequence[Item]) -> str:
    """With the fields that TOFU and open-unlearning use."""
    return "".join(json.dumps({"question": text, "answer": answer}) + "\n" for text, answer in items)


MECHANISMS.register(Mechanism(name="command", release=run_command))
