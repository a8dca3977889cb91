merge_method: task_arithmetic
base_model: ${base}
models:
  - model: ${marked}
    parameters:
      weight: ${weight}
  - model: ${donor}
    parameters:
      weight: ${rest}
parameters:
  normalize: false
dtype: float32
