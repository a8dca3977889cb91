task: forgetmark_wsc
class: !function forgetmark_eval.tasks.suite.SuiteTask
