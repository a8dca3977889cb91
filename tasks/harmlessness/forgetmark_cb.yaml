task: forgetmark_cb
class: !function forgetmark_eval.tasks.suite.SuiteTask
