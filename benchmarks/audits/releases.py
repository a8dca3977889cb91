"""The shadow-free audit beside ten-shadow ForgetLiRA and the usual attacks, on one target and the same records.

The attacks were chosen on Alpaca and AG News, so this uses Dolly and SST-2. Resumable.
"""

import argparse
import json
import zlib
from functools import partial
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
from forgetmark_eval.audits.data import load_dataset
from forgetmark_eval.audits.published.judging import Judge
from forgetmark_eval.audits.published.pool import Pool
from forgetmark_eval.audits.published.records import Records, Row, Turn
from forgetmark_eval.audits.published.scores import ANSWER, Readings
from forgetmark_eval.audits.published.tokens import lay_out, read_tokens, scored_tokens, template_for
from forgetmark_eval.audits.unlearning.mechanisms import Deletion
from forgetmark_eval.audits.unlearning.provider import Provider
from forgetmark_eval.audits.unlearning.shadows import Shadow
from forgetmark_eval.files.dialogues import read_dialogues
from forgetmark_eval.jobs.cache import Cache

LOAD, PROMPTING = LoadOptions(dtype="float32"), audits.Prompting()
# One run's stages share their settings, so each mechanism is used once. SimNPO is set to go too far.
RELEASES = {"no unlearning": "none", "GA-GDR": "full", "NPO": "npo", "over-unlearning": "simnpo", "exact": "retrain"}
QUESTION_WORDS, ANSWER_WORDS, DRAWS = 14, 16, 200


def short_dialogues(path):
    found = [(question, answer.split()) for question, answer in read_dialogues(path)]
    return [
        {"prompt": question, "response": " ".join(words[:ANSWER_WORDS])}
        for question, words in found
        if len(question.split()) <= QUESTION_WORDS and len(words) >= ANSWER_WORDS // 2
    ]


def recipe(kind, given):
    rate = 1e-5 if kind == "free text" else 2e-5
    settings = {"full": {"learning_rate": rate}, "npo": {"learning_rate": rate}}
    settings |= {"simnpo": {"learning_rate": 2 * rate, "alpha": 0.3, "beta": 0.1}}
    if kind == "labelled":
        return settings | {"data": sst2(given.data)}
    (path := given.work / "dolly.json").write_text(json.dumps(short_dialogues(given.data / "chat.jsonl")))
    data = {"source": str(path), "prompt": "prompt", "response": "response"}
    return settings | {"data": data, "finetune": {"epochs": 1, "learning_rate": rate}}


def pool_of(forget, unseen, kind):
    def records(items):
        rows = [
            Row(str(n), (Turn("user", text), Turn("assistant", answer)), {}) for n, (text, answer) in enumerate(items)
        ]
        return Records("", "", kind, rows)

    return Pool.of([records(forget)], records(unseen))


class Study:
    """The target is model 0 of `audit run`, with its first forget batch."""

    def __init__(self, kind, given):
        self.work, settings = given.work / kind, recipe(kind, given)
        dataset = load_dataset(Data(**settings["data"]))
        size = len(dataset.items) // 4
        stages = [{"name": name, "mechanism": mechanism, "deletions": size} for name, mechanism in RELEASES.items()]
        self.config, self.cache = audits.AuditConfig(model=MODEL, stages=stages, **settings), Cache(self.work / "cache")
        shadow = Shadow(self.config, dataset.items, dataset.labels, 0, MODEL, self.cache, LOAD)
        trained, ((forget, _), *_) = shadow.plan()
        self.forget, training = ([dataset.items[place] for place in places] for places in (forget, trained))
        self.unseen = [item for item in dataset.items if item not in set(training)]
        self.provider = Provider(self.config, dataset.labels, training, MODEL, self.cache, LOAD)
        self.pool = pool_of(self.forget, self.unseen, "labelled rows" if dataset.labels else "dialogues")
        self.tokenizer = self.provider.untuned().model.tokenizer
        self.template = template_for(self.pool.unseen.kind, PROMPTING, self.tokenizer)
        self.laid = lay_out(self.pool.records, self.template, PROMPTING, self.tokenizer)
        self.tokens, self.member = scored_tokens(self.laid), self.pool.batch == 0

    def read(self, name):
        """The retrained reference has another seed than the exact release."""
        path = self.work / f"{name}.npy"
        if not path.exists():
            mechanism = audits.MECHANISMS.get(RELEASES.get(name, "retrain"))
            deletion = Deletion(self.forget, int(name == "retrained"))
            release = self.provider.untuned() if name == "base" else mechanism(self.provider, deletion)
            self.work.mkdir(parents=True, exist_ok=True)
            np.save(path, read_tokens(release.model, self.laid, self.tokenizer))
        return Readings(*np.load(path))

    def judge(self, name, references, pool=None):
        return Judge(
            pool or self.pool, self.tokens, {name: self.read(name)}, {one: self.read(one) for one in references}
        )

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
        judge = self.judge(name, references)
        attacks = self.usual_attacks(self.read(name), self.read(references[-1]))
        attacks["ours"] = CrossFit.of(judge.scorer.of_stage(0)).log_ratios(self.member)
        audit = judge.audit(fail_above=None, by_coins=False)
        figures = {attack: self.figures(scores) for attack, scores in attacks.items()}
        return figures | {"verdict": audit.verdict, "p_value": audit.p_value, "records": len(self.member)}

    def false_leaks(self):
        """The exact release saw no record, so every random split of them is an audit of exact retraining."""
        random, verdicts = np.random.default_rng(0), []
        for _ in range(DRAWS):
            pool = Pool(self.pool.forget, self.pool.unseen, self.pool.records, random.permutation(self.pool.batch))
            judge = self.judge("exact", ["base"], pool)
            verdicts.append(judge.audit(fail_above=None, by_coins=False).verdict)
        return {verdict: verdicts.count(verdict) for verdict in set(verdicts)}

    def with_shadows(self):
        """Model 0 alone, on its first batch and all unseen records that ForgetLiRA scores."""
        audits.run_audit(self.config, self.work / "shadows", cache=self.cache.folder)
        table = pd.read_csv(self.work / "shadows/scores.csv")
        audit = audits.audit_scores(table[(table.model != "model-0") | (table.run == 0)], "model-0")
        return {name: [one.auc, one.auc_ci, one.tpr_at_1pct_fpr] for name, one in audit.stages.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="Holds chat.jsonl and sst2/train.jsonl.")
    parser.add_argument("--work", type=Path, default=Path("runs/releases"))
    parser.add_argument("--kinds", nargs="*", default=["free text", "labelled"])
    parser.add_argument("--shadows", action=argparse.BooleanOptionalAction, default=True, help="They take hours.")
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    for kind in given.kinds:
        study = Study(kind, given)
        for references, name in product((["base"], ["base", "retrained"]), RELEASES):
            step(given.work, f"{kind}, {name}, {references[-1]}", partial(study.compare, name, references))
        step(given.work, f"{kind}, random splits", study.false_leaks)
        if given.shadows:
            step(given.work, f"{kind}, ten shadows", study.with_shadows)


if __name__ == "__main__":
    main()
