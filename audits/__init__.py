"""The unlearning cascade, reversed self-distillation and the pairwise ForgetLiRA audit."""

# Lazy, so that start-up does not wait for torch.
lazy from .attacks.forgetlira import audit_arrays as audit_arrays, audit_scores as audit_scores
lazy from .config import (
    MECHANISMS as MECHANISMS,
    AuditConfig as AuditConfig,
    CascadeConfig as CascadeConfig,
    Columns as Columns,
)
lazy from .example import write_example as write_example
lazy from .prompting import Prompting as Prompting
lazy from .published.canaries import choose_canaries as choose_canaries
lazy from .published.run import audit_releases as audit_releases
lazy from .results import Audit as Audit, save_audit as save_audit
lazy from .run import run_audit as run_audit
lazy from .unlearning.cascade import run_cascade as run_cascade
lazy from .unlearning.ledger import Cascade as Cascade
lazy from .unlearning.mechanisms import Mechanism as Mechanism
