task: forgetmark_copa
class: !function forgetmark_eval.tasks.suite.SuiteTask
