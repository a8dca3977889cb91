task: forgetmark_arc_challenge
class: !function forgetmark_eval.tasks.suite.SuiteTask
