model:
  name: lr
  linear: {}
train:
  wide: {lr: 0.5}  # the default suits weights that share the logit with other towers
