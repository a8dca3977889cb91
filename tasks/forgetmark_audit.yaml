task: forgetmark_audit
class: !function forgetmark_eval.tasks.audit.AuditTask
