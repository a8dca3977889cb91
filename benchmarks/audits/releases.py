"""The shadow-free audit beside ten-shadow ForgetLiRA and the usual attacks, on one target and the same records.

The attacks were chosen on Alpaca and AG News, so this uses Dolly and SST-2. Resumable.
"""

import argparse
import json
import zlib
from collections import Counter
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.audits.tables import MODEL, sst2
from benchmarks.common import step
from forgetmark_eval import LoadOptions, audits
from forgetmark_eval.audits.attacks.cross_fit import CrossFit
from forgetmark_eval.audits.config import Data
from forgetmark_eval.audits.data import Item, load_dataset
from forgetmark_eval.audits.published.judging import Judge
from forgetmark_eval.audits.published.pool import Pool
from forgetmark_eval.audits.published.records import Records, Row, Turn
from forgetmark_eval.audits.published.scores import ANSWER, Readings
from forgetmark_eval.audits.published.tokens import lay_out, read_tokens, scored_tokens, template_for
from forgetmark_eval.audits.unlearning.mechanisms import Deletion
from forgetmark_eval.audits.unlearning.provider import Provider
from forgetmark_eval.audits.unlearning.shadows import Shadow
from forgetmark_eval.files.dialogues import read_dialogues
from forgetmark_eval.files.reading import read_records
from forgetmark_eval.files.writing import write_text
from forgetmark_eval.hashing import derive_seed
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.models.loading import load_tokenizer
from forgetmark_eval.models.signature import content_digest

LOAD, PROMPTING = LoadOptions(dtype="float32"), audits.Prompting()
# One run's stages share their settings, so each mechanism is used once. SimNPO is set to go too far.
RELEASES = {"no unlearning": "none", "GA-GDR": "full", "NPO": "npo", "over-unlearning": "simnpo", "exact": "retrain"}
QUESTION_WORDS, ANSWER_WORDS, ROWS, DRAWS, DRAWN = 40, 24, 2048, 200, 150


def short_dialogues(path):
    found = [(question, answer.split()) for question, answer in read_dialogues(path)]
    return [
        Item(question, " ".join(words[:ANSWER_WORDS]))
        for question, words in found
        if len(question.split()) <= QUESTION_WORDS and len(words) >= ANSWER_WORDS // 3
    ]


def recipe(kind, given):
    """The settings of `audit run`, and records of the same form from another source."""
    rate = 1e-5 if kind == "free text" else 2e-5
    settings = {"full": {"learning_rate": rate}, "npo": {"learning_rate": rate}}
    settings |= {"simnpo": {"learning_rate": 2 * rate, "alpha": 0.3, "beta": 0.1}}
    if kind == "labelled":
        news = [record["text"].lower() for record in read_records(given.data / "ag_news.jsonl")[: 4 * DRAWN]]
        other = [Item(" ".join(text.split()[:20]), ("negative", "positive")[n % 2]) for n, text in enumerate(news)]
        return settings | {"data": sst2(given.data, ROWS)}, other
    rows = [{"prompt": text, "response": answer} for text, answer in short_dialogues(given.data / "chat.jsonl")]
    write_text(path := given.work / "dolly.json", json.dumps(rows))
    settings |= {"data": {"source": str(path), "prompt": "prompt", "response": "response"}}
    other = short_dialogues(given.data / "alpaca.jsonl")[: 4 * DRAWN]
    return settings | {"finetune": {"epochs": 1, "learning_rate": rate}}, other


def turns_of(item):
    return Turn("user", item.text), Turn("assistant", item.answer)


class Study:
    """The target is model 0 of `audit run`, with its first batch of forget and unseen examples."""

    def __init__(self, kind, given):
        self.work, (settings, self.other) = given.work / kind, recipe(kind, given)
        dataset = load_dataset(Data(**settings["data"]))
        size = len(dataset.items) // 4
        stages = [{"name": name, "mechanism": mechanism, "deletions": size} for name, mechanism in RELEASES.items()]
        self.config, self.cache = audits.AuditConfig(model=MODEL, stages=stages, **settings), Cache(self.work / "cache")
        base = content_digest(MODEL, LOAD)
        trained, (run, *_) = Shadow(self.config, dataset.items, dataset.labels, 0, base, self.cache, LOAD).plan()
        self.forget, self.unseen, training = ([dataset.items[place] for place in part] for part in (*run, trained))
        self.provider = Provider(self.config, dataset.labels, training, base, self.cache, LOAD)
        self.kind, self.tokenizer = "labelled rows" if dataset.labels else "dialogues", load_tokenizer(MODEL, LOAD)
        records = [turns_of(item) for item in (*self.forget, *self.unseen, *self.other)]
        laid = lay_out(records, template_for(self.kind, PROMPTING, self.tokenizer), PROMPTING, self.tokenizer)
        self.laid, self.read = dict(zip(records, laid, strict=True)), cache(self._read)
        self.pool = self.pool_of(self.forget, self.unseen)
        self.tokens, self.member = self.tokens_of(self.pool), self.pool.batch == 0

    def pool_of(self, forget, unseen):
        files = [[Row(str(n), turns_of(item), {}) for n, item in enumerate(items)] for items in (forget, unseen)]
        return Pool.of([Records("", "", self.kind, files[0])], Records("", "", self.kind, files[1]))

    def tokens_of(self, pool):
        return scored_tokens([self.laid[turns] for turns in pool.records])

    def _read(self, name):
        """For each record. A release has the seed of model 0's stage, and the retrained reference another."""
        path, laid = self.work / f"{name}.npy", list(self.laid.values())
        if not path.exists():
            mechanism = RELEASES.get(name, "retrain")
            seed = derive_seed(self.provider.key, 0, mechanism, len(self.forget)) if name in RELEASES else 0
            serve = partial(audits.MECHANISMS.get(mechanism), self.provider, Deletion(self.forget, seed))
            release = self.provider.untuned() if name == "base" else serve()
            self.work.mkdir(parents=True, exist_ok=True)
            np.save(path, read_tokens(release.model, laid, self.tokenizer))
        ends = np.cumsum(np.bincount(scored_tokens(laid).record))[:-1]
        return dict(zip(self.laid, np.split(np.load(path), ends, axis=1), strict=True))

    def readings(self, name, pool):
        return Readings(*np.hstack([self.read(name)[turns] for turns in pool.records]))

    def judge(self, name, references, pool):
        read = {one: self.readings(one, pool) for one in references}
        return Judge(pool, self.tokens_of(pool), {name: self.readings(name, pool)}, read)

    def figures(self, scores):
        auc = roc_auc_score(self.member, scores)
        scores = scores if auc >= 0.5 else -scores
        tpr = (scores[self.member] > np.quantile(scores[~self.member], 0.99, method="higher")).mean()
        return [round(max(auc, 1 - auc), 3), round(float(tpr), 3)]

    def usual_attacks(self, own, reference):
        answers = self.tokens.part == ANSWER

        def by_record(values, how="mean"):
            return pd.Series(values[answers]).groupby(self.tokens.record[answers]).agg(how).to_numpy()

        def least(values):
            return values.nsmallest(max(1, len(values) // 5)).mean()

        loss, theirs = (-by_record(one.log_probability) for one in (own, reference))
        return {
            "loss": -loss,
            "zlib": -loss / [len(zlib.compress(turns[-1].content.encode())) for turns in self.pool.records],
            "Min-K%": by_record(own.log_probability, least),
            "Min-K%++": by_record((own.log_probability - own.mean) / own.spread, least),
            "loss ratio": -loss / theirs,
            "loss difference": theirs - loss,
        }

    def compare(self, name, references):
        """Each attack's AUC, and its TPR at 1%."""
        judge = self.judge(name, references, self.pool)
        attacks = self.usual_attacks(self.readings(name, self.pool), self.readings(references[-1], self.pool))
        attacks["ours"] = CrossFit.of(judge.scorer.of_stage(0)).log_ratios(self.member)
        audit = judge.audit(fail_above=None, by_coins=False)
        figures = {attack: self.figures(scores) for attack, scores in attacks.items()}
        return figures | {"verdict": audit.verdict, "p_value": audit.p_value, "records": len(self.member)}

    def false_leaks(self, *, one_source):
        """The exact release saw none of these records, so every draw of them is an audit of exact retraining."""
        random, verdicts, own = np.random.default_rng(0), Counter(), [*self.forget, *self.unseen]
        for _ in range(DRAWS):
            drawn, other = ([items[n] for n in random.permutation(len(items))] for items in (own, self.other))
            pool = self.pool_of(drawn[:DRAWN], (drawn[DRAWN:] if one_source else other)[:DRAWN])
            verdicts[self.judge("exact", ["base"], pool).audit(fail_above=None, by_coins=False).verdict] += 1
        return verdicts

    def passes(self):
        """Over the audited records, where one of training counts as three. The shadows' unlearning is left out."""
        audited, trained, epochs = len(self.member), len(self.provider.training), self.config.finetune.epochs
        shadows = self.config.shadows * (3 * epochs * trained / audited + 1) + 1
        return {"base": 2, "retrained": 3 + 3 * epochs * (trained - len(self.forget)) / audited, "shadows": shadows}

    def with_shadows(self, name):
        """ForgetLiRA on one stage of model 0, and on the same examples."""
        if not (path := self.work / "shadows/scores.csv").exists():
            audits.run_audit(self.config, path.parent, cache=self.cache.folder, load=LOAD)
        table = pd.read_csv(path).query("stage == @name and (model != 'model-0' or run == 0)")
        audit = audits.audit_scores(table, "model-0")
        figures = audit.stages[name].model_dump(include={"auc", "auc_ci", "tpr_at_1pct_fpr"})
        return figures | {"verdict": audit.verdict, "p_value": audit.p_value}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="Holds Dolly as chat.jsonl, sst2/, and two other sources."
    )
    parser.add_argument("--work", type=Path, default=Path("runs/releases"))
    parser.add_argument("--kinds", nargs="*", default=["free text", "labelled"])
    parser.add_argument("--shadows", action=argparse.BooleanOptionalAction, default=True, help="They take hours.")
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    for kind in given.kinds:
        study = Study(kind, given)
        for references, name in product((["base"], ["base", "retrained"]), RELEASES):
            step(given.work, f"{kind}, {name}, {references[-1]}", partial(study.compare, name, references))
        step(given.work, f"{kind}, one source", partial(study.false_leaks, one_source=True))
        step(given.work, f"{kind}, two sources", partial(study.false_leaks, one_source=False))
        step(given.work, f"{kind}, passes", study.passes)
        for name in RELEASES if given.shadows else ():
            step(given.work, f"{kind}, {name}, ten shadows", partial(study.with_shadows, name))


if __name__ == "__main__":
    main()
