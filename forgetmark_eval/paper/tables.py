"""One function for each table."""

from collections.abc import Callable, Iterator
from pathlib import Path

from forgetmark_eval.files.configs import read_config
from forgetmark_eval.files.dialogues import read_dialogues
from forgetmark_eval.files.key_lists import read_keys
from forgetmark_eval.files.writing import exclusive, save_result
from forgetmark_eval.fingerprint.verify.verdict import Verification
from forgetmark_eval.harmlessness.suite import Suite
from forgetmark_eval.merge_recipes.changes.base import Change
from forgetmark_eval.merge_recipes.changes.finetuning import Finetune
from forgetmark_eval.merge_recipes.changes.weights import Merge
from forgetmark_eval.models.loading import require_model
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.signature import signature
from forgetmark_eval.paper.config import TablesConfig
from forgetmark_eval.paper.results import PaperTables, Row
from forgetmark_eval.paper.study import THRESHOLDS, Study


def make_tables(
    config: TablesConfig | Path | str, output: Path | str, *, load: LoadOptions | None = None
) -> PaperTables:
    """Write tables.json in `output`. The same call resumes. `output`/marks holds fingerprints, so keep it private."""
    config, output, load = read_config(TablesConfig, config), Path(output), load or LoadOptions()
    study = Study(config, output, load)
    _require_inputs(config, load)
    wanted = [(title, rows) for number, title, rows in _TABLES if number in config.tables]
    notes = {
        f"Each task used at most its first {config.harmlessness_limit} examples.": config.harmlessness_limit,
        f"Token Forcing tried a sample of {config.forced_tokens} tokens.": config.forced_tokens,
    }
    with exclusive(output):
        if config.keys and 7 in config.tables:
            # Too few keys would otherwise show only in the last table.
            study.marks.fingerprint("forgetmark", max(config.sizes))
        result = PaperTables(
            model=config.model,
            tables={title: list(rows(study)) for title, rows in wanted},
            notes=[note for note, applies in notes.items() if applies],
        )
        save_result(result, output / "tables.json")
    return result


def _require_inputs(config: TablesConfig, load: LoadOptions) -> None:
    """A run takes hours, so a mistake must show now."""
    for name in (*config.unrelated, *(config.estimators if 3 in config.tables else ())):
        require_model(name, load)
    if config.finetune_data and 5 in config.tables:
        read_dialogues(config.finetune_data)
    if config.donor and 4 in config.tables:
        target, donor = (signature(name, load) for name in (config.model, config.donor))
        target.require_mergeable(donor, config.model, config.donor)
    if config.prompts:
        read_keys(config.prompts)
    if {2, 7} & set(config.tables):
        Suite.from_environment(1)


def _figures(result: Verification) -> Row:
    rates: Row = {"FSR": result.fsr, "FSR_prb": result.fsr_prb, "FSR_rouge": result.fsr_rouge}
    return rates | {"p-value": result.p_value, "Verdict": result.verdict}


def _effectiveness(study: Study) -> Iterator[Row]:
    for scheme in study.config.schemes:
        mark = study.marks.mark(scheme)
        marked = study.summary(mark.model, mark.fingerprint).verification
        unmarked = study.summary(study.config.model, mark.fingerprint).verification
        yield {"Scheme": scheme, **_figures(marked), "Unmarked FSR": unmarked.fsr, "Unmarked": unmarked.verdict}


def _calibration(study: Study) -> Iterator[Row]:
    config, path = study.config, study.marks.mark("forgetmark").fingerprint
    for name in dict.fromkeys(filter(None, (config.model, config.donor, *config.unrelated))):
        summary = study.summary(name, path)
        rates: Row = {f"P < {limit:g}": share for limit, share in zip(THRESHOLDS, summary.below, strict=True)}
        result = summary.verification
        yield {"Unmarked model": name, **rates, "FSR_rouge": result.fsr_rouge, "Verdict": result.verdict}


def _harmlessness(study: Study) -> Iterator[Row]:
    for scheme in study.config.schemes:
        yield {"Scheme": scheme, **study.accuracy(study.marks.mark(scheme)).row()}


def _stealthiness(study: Study) -> Iterator[Row]:
    for scheme in study.config.schemes:
        result = study.stealth(study.marks.mark(scheme))
        row: Row = {"Scheme": scheme}
        row |= {f"Perplexity, {name}": value for name, value in result.key_perplexity.items()}
        row |= {f"Detected {form}": forcing.detected for form, forcing in result.token_forcing.items()}
        yield row | {"False activations": result.false_activations}


def _merging(study: Study) -> Iterator[Row]:
    config, rows = study.config, dict[str, Row]()
    assert config.donor
    merges: list[Change] = [
        Merge(name=method, method=method, donor=config.donor, ratios=config.ratios) for method in ("task", "ties")
    ]
    for cell, figures in study.grid("merges", merges, "likelihoods"):
        if cell.strengths:
            result = figures.verification
            row = rows.setdefault(cell.strength, {"Marked weight": cell.strength})
            row |= {
                f"{cell.fingerprint}, {cell.change}": result.fsr,
                f"{cell.fingerprint}, {cell.change} p": result.p_value,
            }
    yield from rows.values()


def _fine_tuning(study: Study) -> Iterator[Row]:
    assert study.config.finetune_data
    tuning = Finetune(method="lora", data=study.config.finetune_data, steps=study.config.finetune_steps)
    for cell, figures in study.grid("fine-tuning", [tuning], "gray"):
        yield {"Scheme": cell.fingerprint, "Steps": int(cell.strength or 0), **_figures(figures.verification)}


def _selection(study: Study) -> Iterator[Row]:
    for selection in ("random", "entropy"):
        path = study.marks.fingerprint("forgetmark", study.config.n, selection)
        for name in (study.config.model, *study.config.unrelated):
            summary = study.summary(name, path)
            yield {"Selection": selection, "Model": name, "P(v|k)": summary.probability, "ROUGE-L": summary.rouge}


def _sizes(study: Study) -> Iterator[Row]:
    for n in study.config.sizes:
        mark = study.marks.mark("forgetmark", n)
        summary = study.summary(mark.model, mark.fingerprint)
        row: Row = {"N": n, "P(v|k)": summary.probability, "ROUGE-L": summary.rouge}
        yield row | {"p-value": summary.verification.p_value} | study.accuracy(mark).row()


_TABLES: list[tuple[int, str, Callable[[Study], Iterator[Row]]]] = [
    (1, "Table 1: effectiveness", _effectiveness),
    (1, "Threshold calibration", _calibration),
    (2, "Table 2: harmlessness", _harmlessness),
    (3, "Table 3: stealthiness", _stealthiness),
    (4, "Table 4: merging, with FSR_prb for our scheme", _merging),
    (5, "Table 5: incremental fine-tuning", _fine_tuning),
    (6, "Table 6: selection", _selection),
    (7, "Table 7: size of the key set", _sizes),
]
