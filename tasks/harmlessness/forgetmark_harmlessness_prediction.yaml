group: forgetmark_harmlessness_prediction
group_alias: prediction
task:
  - forgetmark_lambada_openai
  - forgetmark_lambada_standard
aggregate_metric_list:
  - metric: acc
    weight_by_size: false
metadata:
  version: 1
