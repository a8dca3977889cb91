group: forgetmark_harmlessness_reasoning
group_alias: reasoning
task:
  - forgetmark_anli_r1
  - forgetmark_anli_r2
  - forgetmark_anli_r3
  - forgetmark_arc_easy
  - forgetmark_arc_challenge
  - forgetmark_openbookqa
  - forgetmark_winogrande
  - forgetmark_logiqa
aggregate_metric_list:
  - metric: acc
    weight_by_size: false
metadata:
  version: 1
