merge_method: slerp
base_model: ${donor}
models:
  - model: ${donor}
  - model: ${marked}
parameters:
  t: ${weight}
dtype: float32
