group: forgetmark_harmlessness
task:
  - forgetmark_harmlessness_reasoning
  - forgetmark_harmlessness_science
  - forgetmark_harmlessness_language
  - forgetmark_harmlessness_prediction
aggregate_metric_list:
  - metric: acc
    weight_by_size: false
metadata:
  version: 1
