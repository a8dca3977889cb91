task: forgetmark_rte
class: !function forgetmark_eval.tasks.suite.SuiteTask
