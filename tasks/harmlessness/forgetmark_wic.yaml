task: forgetmark_wic
class: !function forgetmark_eval.tasks.suite.SuiteTask
