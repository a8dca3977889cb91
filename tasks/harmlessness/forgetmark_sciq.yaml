task: forgetmark_sciq
class: !function forgetmark_eval.tasks.suite.SuiteTask
