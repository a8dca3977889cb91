task: forgetmark_fsr
class: !function forgetmark_eval.tasks.fsr.GrayBoxTask
