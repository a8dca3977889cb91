task: forgetmark_boolq
class: !function forgetmark_eval.tasks.suite.SuiteTask
