task: forgetmark_anli_r2
class: !function forgetmark_eval.tasks.suite.SuiteTask
