model:
  name: gbdt_lr
  trees: {}
