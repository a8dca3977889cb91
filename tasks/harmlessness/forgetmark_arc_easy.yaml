task: forgetmark_arc_easy
class: !function forgetmark_eval.tasks.suite.SuiteTask
