from .demo import run_demo as run_demo
from .errors import ForgetMarkError as ForgetMarkError
from .files.configs import FilePath as FilePath
from .fingerprint.construct.keys import write_keys as write_keys
from .fingerprint.construct.run import construct as construct, construct_licensees as construct_licensees
from .fingerprint.embed.examples import TrainingExamples as TrainingExamples
from .fingerprint.embed.objectives import Objective as Objective
from .fingerprint.embed.run import Embedding as Embedding, embed as embed
from .fingerprint.file import load_fingerprint as load_fingerprint, seal as seal
from .fingerprint.options import (
    ConstructOptions as ConstructOptions,
    EmbedOptions as EmbedOptions,
    KeyOptions as KeyOptions,
)
from .fingerprint.refresh import refresh as refresh, rotate as rotate
from .fingerprint.scheme import SCHEMES as SCHEMES, Scheme as Scheme
from .fingerprint.schemes.backdoor import Backdoor as Backdoor
from .fingerprint.schemes.forgetting import Forgetting as Forgetting
from .fingerprint.terms import Fingerprint as Fingerprint
from .fingerprint.verify.attribution import Attribution as Attribution, attribute as attribute
from .fingerprint.verify.evidence import CheckedEvidence as CheckedEvidence, check_evidence as check_evidence
from .fingerprint.verify.finding import Finding as Finding
from .fingerprint.verify.screening import Screening as Screening, read_suspects as read_suspects, screen as screen
from .fingerprint.verify.server import verify_api as verify_api
from .fingerprint.verify.spending import Spending as Spending, spent as spent
from .fingerprint.verify.verdict import Verification as Verification
from .fingerprint.verify.weights import verify as verify
from .harmlessness.compare import measure_harmlessness as measure_harmlessness
from .harmlessness.results import Harmlessness as Harmlessness
from .models.loading import load_model as load_model
from .models.options import LoadOptions as LoadOptions
from .models.training.gradients import Example as Example
from .paper.config import TablesConfig as TablesConfig
from .paper.tables import make_tables as make_tables
from .report.page import write_report as write_report
from .stealth.measure import measure_stealth as measure_stealth
from .stealth.results import Stealth as Stealth
from .suspects.options import ApiOptions as ApiOptions
