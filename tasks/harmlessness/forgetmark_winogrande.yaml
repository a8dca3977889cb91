task: forgetmark_winogrande
class: !function forgetmark_eval.tasks.suite.SuiteTask
