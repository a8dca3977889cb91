"""Prove that a language model is yours, and audit what unlearning leaks."""

# Lazy, so that start-up does not wait for torch.
lazy from .demo import run_demo as run_demo
lazy from .errors import ForgetMarkError as ForgetMarkError
lazy from .files.configs import FilePath as FilePath
lazy from .fingerprint.construct.keys import write_keys as write_keys
lazy from .fingerprint.construct.run import construct as construct, construct_licensees as construct_licensees
lazy from .fingerprint.embed.examples import TrainingExamples as TrainingExamples
lazy from .fingerprint.embed.objectives import Objective as Objective
lazy from .fingerprint.embed.run import Embedding as Embedding, embed as embed
lazy from .fingerprint.file import load_fingerprint as load_fingerprint, seal as seal
lazy from .fingerprint.options import (
    ConstructOptions as ConstructOptions,
    EmbedOptions as EmbedOptions,
    KeyOptions as KeyOptions,
)
lazy from .fingerprint.refresh import refresh as refresh, rotate as rotate
lazy from .fingerprint.scheme import SCHEMES as SCHEMES, Scheme as Scheme
lazy from .fingerprint.schemes.backdoor import Backdoor as Backdoor
lazy from .fingerprint.schemes.forgetting import Forgetting as Forgetting
lazy from .fingerprint.terms import Fingerprint as Fingerprint
lazy from .fingerprint.verify.attribution import Attribution as Attribution, attribute as attribute
lazy from .fingerprint.verify.evidence import CheckedEvidence as CheckedEvidence, check_evidence as check_evidence
lazy from .fingerprint.verify.finding import Finding as Finding
lazy from .fingerprint.verify.screening import Screening as Screening, read_suspects as read_suspects, screen as screen
lazy from .fingerprint.verify.server import verify_api as verify_api
lazy from .fingerprint.verify.spending import Spending as Spending, spent as spent
lazy from .fingerprint.verify.verdict import Verification as Verification
lazy from .fingerprint.verify.weights import verify as verify
lazy from .harmlessness.compare import measure_harmlessness as measure_harmlessness
lazy from .harmlessness.results import Harmlessness as Harmlessness
lazy from .models.loading import load_model as load_model
lazy from .models.options import LoadOptions as LoadOptions
lazy from .models.training.gradients import Example as Example
lazy from .paper.config import TablesConfig as TablesConfig
lazy from .paper.tables import make_tables as make_tables
lazy from .report.page import write_report as write_report
lazy from .stealth.measure import measure_stealth as measure_stealth
lazy from .stealth.results import Stealth as Stealth
lazy from .suspects.options import ApiOptions as ApiOptions
