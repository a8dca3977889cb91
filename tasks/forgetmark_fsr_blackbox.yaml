task: forgetmark_fsr_blackbox
class: !function forgetmark_eval.tasks.fsr.BlackBoxTask
