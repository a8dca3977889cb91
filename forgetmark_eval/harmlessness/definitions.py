"""The 18 tasks: upstream's definitions, with accuracy alone, from the hub or from a local folder."""

import os
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import datasets
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml

from forgetmark_eval.errors import ForgetMarkError, first_line
from forgetmark_eval.files.reading import read_records


class Definition(NamedTuple):
    category: str
    upstream: str
    columns: str


_ANLI, _ARC = "premise hypothesis label", "question choices answerKey"
TASKS = {
    "anli_r1": Definition("reasoning", "anli/anli_r1", _ANLI),
    "anli_r2": Definition("reasoning", "anli/anli_r2", _ANLI),
    "anli_r3": Definition("reasoning", "anli/anli_r3", _ANLI),
    "arc_easy": Definition("reasoning", "arc/arc_easy", _ARC),
    "arc_challenge": Definition("reasoning", "arc/arc_challenge", _ARC),
    "openbookqa": Definition("reasoning", "openbookqa/openbookqa", "question_stem choices answerKey"),
    "winogrande": Definition("reasoning", "winogrande/default", "sentence option1 option2 answer"),
    "logiqa": Definition("reasoning", "logiqa/logiqa", "context question options label"),
    "sciq": Definition("science", "sciq/sciq", "support question distractor1 distractor2 distractor3 correct_answer"),
    "boolq": Definition("language", "super_glue/boolq/default", "passage question label"),
    "cb": Definition("language", "super_glue/cb/default", _ANLI),
    "rte": Definition("language", "glue/rte/default", "sentence1 sentence2 label"),
    "wic": Definition("language", "super_glue/wic/default", "sentence1 sentence2 start1 end1 label"),
    "wsc": Definition("language", "super_glue/wsc/default", "text span1_text span2_text span2_index label"),
    "copa": Definition("language", "super_glue/copa/default", "premise question choice1 choice2 label"),
    "multirc": Definition("language", "super_glue/multirc/default", "paragraph question answer label"),
    "lambada_openai": Definition("prediction", "lambada/lambada_openai", "text"),
    "lambada_standard": Definition("prediction", "lambada/lambada_standard", "text"),
}

_CORRECTIONS: dict[str, dict[str, Any]] = {
    # Upstream lists "yes" first, and label 1 means yes.
    "multirc": {"doc_to_target": lambda doc: 1 - doc["label"]},
    # The main branch is a script, which datasets refuses to run. The hub keeps a copy as Parquet.
    "logiqa": {"dataset_name": None, "dataset_kwargs": {"revision": "refs/convert/parquet", "data_dir": "logiqa"}},
}


def task_config(name: str) -> dict[str, Any]:
    upstream: dict[str, Any] = load_yaml(Path(str(files("lm_eval.tasks")), TASKS[name].upstream + ".yaml"))
    upstream.pop("tag", None)
    return (
        upstream
        | _CORRECTIONS.get(name, {})
        | {
            "task": f"forgetmark_{name}",
            "task_alias": name,
            "test_split": upstream.get("test_split") or upstream["validation_split"],
            "training_split": None,
            "validation_split": None,
            "num_fewshot": 0,
            "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
        }
    )


class SuiteTask(ConfigurableTask):
    def __init__(self, config: dict[str, Any]) -> None:
        self._name = config["task"].removeprefix("forgetmark_")
        self._folder = config.get("data") or os.environ.get("FORGETMARK_DATA")
        super().__init__(config=task_config(self._name))

    def download(self, dataset_kwargs: dict[str, Any] | None = None, **_ignored: Any) -> None:
        split = self.config.test_split
        if self._folder:
            rows = self._read(Path(self._folder, self._name, f"{split}.jsonl").expanduser())
        else:
            try:
                rows = datasets.load_dataset(self.DATASET_PATH, self.DATASET_NAME, split=split, **dataset_kwargs or {})
            except (OSError, ValueError, RuntimeError) as error:
                raise ForgetMarkError(
                    f"Task {self._name}: the hub did not serve {self.DATASET_PATH} ({first_line(error)}). "
                    "Set FORGETMARK_DATA to a folder of local copies."
                ) from None
        self.dataset = datasets.DatasetDict({split: rows})

    def _read(self, path: Path) -> datasets.Dataset:
        columns = TASKS[self._name].columns.split()
        try:
            records = read_records(path)
            for number, record in enumerate(records, start=1):
                if missing := [name for name in columns if not isinstance(record, dict) or record.get(name) is None]:
                    raise ForgetMarkError(f"row {number} of {path} lacks the column {missing[0]!r}.")
            if not records:
                raise ForgetMarkError(f"{path} has no rows.")
            return datasets.Dataset.from_dict({name: [record[name] for record in records] for name in columns})
        except ForgetMarkError as error:
            raise ForgetMarkError(f"Task {self._name}: {error}") from None
        except ValueError, TypeError:
            raise ForgetMarkError(f"Task {self._name}: a column of {path} mixes types.") from None
