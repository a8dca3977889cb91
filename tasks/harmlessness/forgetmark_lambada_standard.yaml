task: forgetmark_lambada_standard
class: !function forgetmark_eval.tasks.suite.SuiteTask
