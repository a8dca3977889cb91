task: forgetmark_anli_r1
class: !function forgetmark_eval.tasks.suite.SuiteTask
