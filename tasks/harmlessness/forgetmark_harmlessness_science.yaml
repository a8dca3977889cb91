group: forgetmark_harmlessness_science
group_alias: science
task:
  - forgetmark_sciq
aggregate_metric_list:
  - metric: acc
    weight_by_size: false
metadata:
  version: 1
