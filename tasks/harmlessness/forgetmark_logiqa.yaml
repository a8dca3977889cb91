task: forgetmark_logiqa
class: !function forgetmark_eval.tasks.suite.SuiteTask
