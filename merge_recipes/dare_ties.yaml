merge_method: dare_ties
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
  normalize: true
dtype: float32
