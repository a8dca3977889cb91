"""The unlearning cascade, reversed self-distillation and the pairwise ForgetLiRA audit."""

from typing import TYPE_CHECKING

from forgetmark_eval.lazy import lazy_exports

if TYPE_CHECKING:
    from forgetmark_eval.audits.cascade import run_cascade
    from forgetmark_eval.audits.config import AuditConfig, CascadeConfig
    from forgetmark_eval.audits.example import write_example
    from forgetmark_eval.audits.forgetlira import audit_arrays, audit_scores
    from forgetmark_eval.audits.ledger import Cascade
    from forgetmark_eval.audits.results import Audit, save_audit
    from forgetmark_eval.audits.run import run_audit

__all__ = [
    "Audit",
    "AuditConfig",
    "Cascade",
    "CascadeConfig",
    "audit_arrays",
    "audit_scores",
    "run_audit",
    "run_cascade",
    "save_audit",
    "write_example",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "cascade": ["run_cascade"],
        "config": ["AuditConfig", "CascadeConfig"],
        "example": ["write_example"],
        "forgetlira": ["audit_arrays", "audit_scores"],
        "ledger": ["Cascade"],
        "results": ["Audit", "save_audit"],
        "run": ["run_audit"],
    },
)
