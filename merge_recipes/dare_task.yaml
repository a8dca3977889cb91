merge_method: dare_linear
base_model: ${base}
models:
  - model: ${marked}
    parameters:
      weight: ${weight}
  - model: ${donor}
    parameters:
      weight: ${rest}
parameters:
  density: 0.4
  normalize: false
dtype: float32
