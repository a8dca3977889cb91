"""The audit's statistics, on simulated scores and against outside oracles."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal, norm
from sklearn.metrics import roc_auc_score, roc_curve
from tensorflow_privacy.privacy.privacy_tests.membership_inference_attack.advanced_mia import compute_score_lira

from forgetmark_eval import ForgetMarkError
from forgetmark_eval.audits import audit_arrays, audit_scores
from forgetmark_eval.audits.attacks.cohorts import Cohort
from forgetmark_eval.audits.attacks.roc import Sample
from forgetmark_eval.audits.scores import arrange, long_table
from tests.support.commands import error_of, run, run_json

STAGES = ["lora", "full"]


def simulate(shift=(0, 0), *, examples=2000, models=11, correlation=0.0, seed=0):
    random = np.random.default_rng(seed)
    forget = random.random((models, examples)) < 0.5
    noise = random.multivariate_normal((0, 0), [[1, correlation], [correlation, 1]], forget.shape)
    return 3 * random.standard_normal((examples, 1)) + noise + forget[..., None] * np.array(shift), forget


def table(*arguments, **keywords):
    return long_table(*simulate(*arguments, **keywords), STAGES).astype({"role": str, "stage": str})


def covers(interval, value):
    return interval[0] <= value <= interval[1]


@pytest.mark.parametrize(("fit", "fixed"), [("per-example", False), ("pooled", True)])
def test_single_stage_lira_equals_the_oracle(fit, fixed):
    scores, forget = simulate((1, 0), examples=200, models=25)
    cohort = Cohort(arrange(long_table(scores[..., :1], forget, ["one"])), [0], [0], fit)
    inside, outside = ([scores[1:, e, :1][forget[1:, e] == role] for e in range(200)] for role in (True, False))
    expected = compute_score_lira(scores[0, :, :1], inside, outside, "both", fixed, "mean")
    assert cohort.log_ratios(np.eye(1)) == pytest.approx(-expected, abs=1e-6)


def test_the_pair_is_a_gaussian_on_the_two_vector():
    scores, forget = simulate((1, 0), examples=30, models=40, correlation=0.7)
    expected = []
    for own, flags in zip(scores.transpose(1, 0, 2), forget.T, strict=True):
        fits = [own[1:][flags[1:] == role] for role in (True, False)]
        expected.append(
            np.subtract(*(multivariate_normal(x.mean(0), np.cov(x.T, ddof=0)).logpdf(own[0]) for x in fits))
        )
    cohort = Cohort(arrange(long_table(scores, forget, STAGES)), [0], [0], "per-example")
    assert cohort.log_ratios(np.eye(2)) == pytest.approx(expected, abs=1e-6)


def test_auc_equals_scikit_learn_with_ties():
    random = np.random.default_rng(0)
    member, scores = random.random(300) < 0.3, random.integers(5, size=300).astype(float)
    sample = Sample(member, np.arange(300), np.zeros(300, int), np.zeros(300, int), shares_shadows=False)
    assert sample.auc(scores).value == pytest.approx(roc_auc_score(member, scores))


def one_target(scores, member):
    zeros = np.zeros(len(scores), int)
    return Sample(member, np.arange(len(scores)), zeros, zeros, shares_shadows=False)


@pytest.mark.parametrize("fpr", [0.01, 0.001])
def test_a_tpr_is_scikit_learns(fpr):
    member = np.arange(6000) < 2500
    scores = np.random.default_rng(0).normal(size=6000) + member
    rates, found, _ = roc_curve(member, scores, drop_intermediate=False)
    assert one_target(scores, member).tpr(scores, fpr)[0] == pytest.approx(found[rates <= fpr].max())


def test_the_interval_of_a_tpr_covers_the_true_one_and_is_not_too_wide():
    member, random, truth = np.arange(4000) < 2000, np.random.default_rng(0), norm.sf(norm.isf(0.01) - 1.5)
    draws = [random.normal(size=4000) + 1.5 * member for _ in range(200)]
    rates, intervals = zip(*(one_target(scores, member).tpr(scores, 0.01) for scores in draws), strict=True)
    assert np.mean([covers(interval, truth) for interval in intervals]) >= 0.92
    assert np.diff(intervals).mean() < 1.3 * 2 * 1.96 * np.std(rates)


def test_the_detectable_excess_is_what_four_audits_in_five_would_find():
    pairs = [audit_scores(table((0.5, 0.5), examples=600, seed=seed), "0").pairs[0] for seed in range(60)]
    # The excess is the lesser of two leads, so it varies a little less than either.
    expected = (norm.isf(0.025) + norm.isf(0.2)) * np.std([pair.excess for pair in pairs])
    assert 0.9 * expected < np.mean([pair.detectable_excess for pair in pairs]) < 1.7 * expected


def test_with_no_leak_the_auc_is_a_half_and_intervals_cover_it():
    pairs = [audit_arrays(*simulate(examples=300, seed=seed), stages=STAGES).pairs[0] for seed in range(60)]
    assert np.mean([pair.auc for pair in pairs]) == pytest.approx(0.5, abs=0.012)
    assert sum(covers(pair.auc_ci, 0.5) for pair in pairs) >= 53
    assert max(pair.epsilon_lower_bound for pair in pairs) == 0


def test_a_leak_that_only_the_pair_shows_is_found():
    audit = audit_arrays(*simulate((0, -0.15), correlation=0.99), stages=STAGES)
    (pair,) = audit.pairs
    assert max(stage.auc for stage in audit.stages.values()) < 0.57 < 0.72 < pair.auc
    assert min(pair.excess_ci[0], pair.gain_over_sum) > 0.1
    assert pair.delta.raw_auc < 0.3
    assert pair.epsilon_lower_bound > 0.5


def test_two_views_of_one_leak_have_excess_and_no_gain():
    (pair,) = audit_arrays(*simulate((1, 1)), stages=STAGES).pairs
    assert pair.excess_ci[0] > 0
    assert abs(pair.gain_over_sum) < 0.005


def test_shifts_in_both_directions_are_found():
    scores, forget = simulate()
    scores += forget[..., None] * np.where(np.arange(2000) % 2, 2, -2)[:, None]
    result = audit_arrays(scores, forget, stages=STAGES).stages["lora"]
    assert result.auc > 0.85
    assert abs(result.raw_auc - 0.5) < 0.05


def test_a_models_overall_offset_changes_nothing():
    scores, forget = simulate((0.5, 0))
    shifted = scores + 4 * np.random.default_rng(1).standard_normal((11, 1, 2))
    first, second = (audit_arrays(own, forget, stages=STAGES).pairs[0].auc for own in (scores, shifted))
    assert first == pytest.approx(second, abs=0.005)


@pytest.mark.parametrize("fit", ["shrunk", "pooled", "per-example"])
def test_balanced_masks_are_trimmed(fit):
    scores, _ = simulate(examples=6000, models=10)
    forget = np.random.default_rng(1).random((10, 6000)).argsort(axis=0) < 5
    audit = audit_arrays(scores, forget, stages=STAGES, fit=fit)
    assert covers(audit.pairs[0].auc_ci, 0.5)
    assert "trimmed" in " ".join(audit.notes)


def test_no_run_of_the_target_enters_the_fit():
    frame = table().assign(run="a")
    audit = audit_scores(pd.concat([frame, frame[frame.model == 0].assign(run="b")]), "0")
    alone = audit_scores(frame, "0")
    assert audit.pairs[0].auc == pytest.approx(alone.pairs[0].auc)
    assert audit.pairs[0].auc_ci == pytest.approx(alone.pairs[0].auc_ci)


def test_retained_examples_are_never_out_and_cohorts_are_apart():
    frame = table()
    later = (frame.role == "forget") & (frame.example % 2 == 0) & (frame.stage == "lora")
    kept = (frame.role == "forget") & (frame.example % 10 == 1)
    frame.loc[later | kept, "role"] = "retain"
    frame.loc[later | kept, "score"] += 5
    audit = audit_scores(frame, "0", fail_above=0.65)
    both, second = audit.pairs
    assert audit.gate.outcome == "pass"
    assert both.cohort == "both"
    assert covers(both.auc_ci, 0.5)
    assert second.cohort == "second"
    assert second.auc > 0.99


def test_models_that_differ_widen_the_interval():
    scores, forget = simulate()
    varied = scores + forget[..., None] * np.linspace(0, 2, 11)[:, None, None]
    same, wide = (
        np.ptp(audit_arrays(own, forget, stages=STAGES, target=range(11)).pairs[0].auc_ci)
        for own in (scores + forget[..., None], varied)
    )
    assert wide > 4 * same


def test_identical_stages_add_nothing():
    scores, forget = simulate((1, 1))
    (pair,) = audit_arrays(scores[..., [0, 0]], forget, stages=STAGES).pairs
    assert (pair.excess, pair.delta.auc) == (pytest.approx(0, abs=1e-4), 0.5)


@pytest.mark.parametrize("shift", [-6, 6])
def test_without_shadows_the_test_is_two_sided_and_says_so(shift):
    audit = audit_arrays(*simulate((0, shift), models=1), stages=STAGES)
    assert audit.shadow_free
    assert "no shadows" in audit.notes[0]
    assert audit.pairs[0].delta.auc > 0.99
    assert covers(audit.stages["lora"].auc_ci, 0.5)
    assert audit.stages["full"].auc > 0.85


def test_small_samples_are_reported():
    scores, forget = simulate(examples=120, models=4)
    audit = audit_arrays(scores, forget, stages=STAGES)
    result, lacking = audit.stages["lora"], int((forget[1:].sum(axis=0) % 3 == 0).sum())
    assert (result.tpr_at_1pct_fpr, result.n_too_few_shadows) == (None, lacking)
    assert f"{lacking} audited scores are left out" in " ".join(audit.notes)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda frame: frame.drop(columns="role"), "no column 'role'"),
        (lambda frame: frame.drop(index=3), "example 1 has no score for stage full"),
        (lambda frame: pd.concat([frame, frame[:1]]), "duplicate rows"),
        (lambda frame: frame.assign(score=frame.score.mask(frame.index == 5)), "NaN or infinite"),
        (lambda frame: frame.assign(score=np.inf), "NaN or infinite"),
        (lambda frame: frame.assign(score="high"), "must hold numbers"),
        (lambda frame: frame.assign(model=frame.model + 1), "Unknown target 0"),
        (lambda frame: frame.assign(role="member"), "has the role 'member'"),
        (lambda frame: frame.assign(role=["forget", "unseen"] * (len(frame) // 2)), "changes its role"),
        (lambda frame: pd.concat([frame.assign(run=1), frame.assign(run=2, role="retain")]), "unseen in one run"),
        (lambda frame: frame.assign(role="forget"), "0 unseen examples"),
        (lambda frame: frame.assign(role="retain"), "no example with the role forget"),
        (lambda frame: frame[:0], "no rows"),
    ],
)
def test_bad_tables_are_named(spoil, message):
    with pytest.raises(ForgetMarkError, match=message):
        audit_scores(spoil(table(examples=40)), "0")


SAVED = {
    "plain": lambda frame: frame.to_csv(index=False),
    "excel": lambda frame: (
        "\ufeffScores;;\r\n\r\n" + frame.to_csv(sep=";", decimal=",", lineterminator="\r\n") + ";;;;;"
    ),
    "typed": lambda frame: (
        frame.rename(columns=str.title).to_csv(index=False).replace(",", " , ").replace("\n", "\n\n")
    ),
    "tabs": lambda frame: frame.assign(role=frame.role.str.upper()).to_csv(index=False, sep="\t"),
    "lines": lambda frame: "\ufeff" + frame.to_json(orient="records", lines=True, double_precision=15) + "\n",
    "array": lambda frame: frame.to_json(orient="records", indent=1, double_precision=15),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them_give_the_same_result(form, tmp_path):
    frame, path = table((1, 0), examples=60), tmp_path / "scores.txt"
    frame["example"] = frame.example.map(lambda number: {0: "NA", 1: "07", 2: "Жук"}.get(number, str(number)))
    path.write_bytes(SAVED[form](frame).encode())
    result = run_json("audit", "scores", path, "--target", 0)
    (pair,) = result["pairs"]
    assert (list(result["stages"]), pair["from"], pair["to"]) == (STAGES, *STAGES)
    assert pair["auc"] == pytest.approx(audit_scores(frame, "0").pairs[0].auc)


def test_an_unquoted_decimal_comma_is_refused(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text("model,example,role,stage,score\nm,1,forget,a,0,5\nm,2,unseen,a,1,5\n")
    assert "more cells" in error_of("audit", "scores", path, "--target", "m")


def test_the_command_fails_above_a_limit_and_keeps_names_as_text(tmp_path):
    frame, path = table((2, 0), examples=100), tmp_path / "scores.csv"
    frame.assign(example="=" + frame.example.astype(str), stage="<b>$" + frame.stage + "_^$").to_csv(path)
    command = ("audit", "scores", path, "--target", 0, "-o", tmp_path)
    assert [run(*command, "--fail-above", limit).exit_code for limit in (0.99, 0.6)] == [0, 3]
    risks = pd.read_csv(tmp_path / "risk.csv")
    assert risks.example.str.startswith("'=").all()
    assert risks.log_ratio.is_monotonic_decreasing
    page = (tmp_path / run_json("report", tmp_path)["report"]).read_text()
    assert "<b>" not in page
    assert "&lt;b&gt;$lora" in page
    assert page.count("data:image/png") == 3
    assert sorted(file.suffix for file in (tmp_path / "report").iterdir()) == [".csv"] * 4 + [".png"] * 3


def test_the_command_does_not_import_torch(tmp_path):
    table(examples=40).to_csv(tmp_path / "scores.csv")
    arguments = ["audit", "scores", str(tmp_path / "scores.csv"), "--target", "0", "--json"]
    code = f"import sys; sys.modules['torch'] = None; from forgetmark_eval.cli import main; main({arguments})"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert json.loads(output)["n_shadows"] == 10


@pytest.mark.parametrize("unseen_in_one_run", [False, True])
def test_one_targets_interval_counts_the_luck_of_its_runs(unseen_in_one_run):
    covered = 0
    for seed in range(40):
        frame = table(examples=500, seed=seed).eval("run = example % 5")
        forget, luck = (frame.role == "forget").to_numpy(), np.random.default_rng(seed).standard_normal(5)
        frame["run"] *= forget if unseen_in_one_run else 1
        frame["score"] += np.where(frame.model == 0, luck[frame.run] * (forget | unseen_in_one_run) / 2, forget)
        audit = audit_scores(frame[frame.stage == "lora"], "0")
        covered += covers(audit.stages["lora"].auc_ci, 0.5)
    assert covered >= 35
    assert ("no unseen ones" in " ".join(audit.notes)) == unseen_in_one_run


def test_one_wild_score_hides_no_leak():
    scores, forget = simulate((1.5, 1.5))
    clean = audit_arrays(scores, forget, stages=STAGES)
    scores[3, 7] = -9999
    audit = audit_arrays(scores, forget, stages=STAGES)
    assert audit.pairs[0].auc == pytest.approx(clean.pairs[0].auc, abs=0.01)
    assert "1 rows are left out for holding a stand-in" in " ".join(audit.notes)


@pytest.mark.parametrize(
    ("text", "message"), [('{"a": 1}\nnull', "JSON object"), ("x" * 200_000, "no column")], ids=range(2)
)
def test_other_files_are_not_tables(text, message, tmp_path):
    (tmp_path / "scores").write_text(text)
    assert message in error_of("audit", "scores", tmp_path / "scores", "--target", "m")


@pytest.mark.parametrize("name", ["scores.parquet", "scores.csv.gz", "scores.jsonl.gz"])
def test_a_table_may_be_parquet_or_gzip_and_say_holdout(tmp_path, name):
    frame = pd.DataFrame({"example": range(40), "role": ["forget", "unseen"] * 20, "score": np.arange(40) % 7 / 4})
    frame = frame.assign(model="m", stage="s")
    saved, path = frame.replace({"role": {"unseen": "Holdout"}}), tmp_path / name
    {"parquet": saved.to_parquet, "csv": saved.to_csv, "jsonl": partial(saved.to_json, orient="records", lines=True)}[
        name.split(".")[1]
    ](path)
    assert audit_scores(path, "m").stages == audit_scores(frame, "m").stages
