task: forgetmark_multirc
class: !function forgetmark_eval.tasks.suite.SuiteTask
