model:
  name: lr
  linear: {}
