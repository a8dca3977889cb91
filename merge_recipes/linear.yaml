merge_method: linear
models:
  - model: ${marked}
    parameters:
      weight: ${weight}
  - model: ${donor}
    parameters:
      weight: ${rest}
parameters:
  normalize: true
dtype: float32
