# The whole donor, plus the mark: what applying the adapter to a sibling model gives.
merge_method: task_arithmetic
base_model: ${base}
models:
  - model: ${marked}
    parameters:
      weight: ${weight}
  - model: ${donor}
    parameters:
      weight: 1.0
parameters:
  normalize: false
dtype: float32
