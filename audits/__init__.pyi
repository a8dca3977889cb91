from .attacks.forgetlira import audit_arrays as audit_arrays, audit_scores as audit_scores
from .config import (
    MECHANISMS as MECHANISMS,
    AuditConfig as AuditConfig,
    CascadeConfig as CascadeConfig,
    Columns as Columns,
)
from .example import write_example as write_example
from .prompting import Prompting as Prompting
from .published.canaries import choose_canaries as choose_canaries
from .published.run import audit_releases as audit_releases
from .results import Audit as Audit, save_audit as save_audit
from .run import run_audit as run_audit
from .unlearning.cascade import run_cascade as run_cascade
from .unlearning.ledger import Cascade as Cascade
from .unlearning.mechanisms import Mechanism as Mechanism
