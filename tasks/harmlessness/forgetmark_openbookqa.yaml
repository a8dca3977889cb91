task: forgetmark_openbookqa
class: !function forgetmark_eval.tasks.suite.SuiteTask
