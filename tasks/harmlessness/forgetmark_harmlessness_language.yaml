group: forgetmark_harmlessness_language
group_alias: language
task:
  - forgetmark_boolq
  - forgetmark_cb
  - forgetmark_rte
  - forgetmark_wic
  - forgetmark_wsc
  - forgetmark_copa
  - forgetmark_multirc
aggregate_metric_list:
  - metric: acc
    weight_by_size: false
metadata:
  version: 1
