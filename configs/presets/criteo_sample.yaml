# Settings for a sample of Criteo's logs with about 100,000 training rows.
base: criteo
output: runs/criteo_sample
dataset:
  min_count: 3
by_model:
  xdeepfm:
    train:
      deep: {l2: 0.003}
  qnn:
    model:
      dim: 16
      quadratic: {batch_norm: true, dropout: 0.25}
    train:
      epochs: 30
      plateau_factor: 1
      dense: {lr: 0.0015}
      deep: {lr: 0.01, l2: 0.02}
      wide: {l2: 0.0005}
