# Frappe at full size, in the split of BARS's Frappe_x1.
base: frappe
output: runs/frappe_full
model:
  name: pnn
  dim: 32
  dnn: {batch_norm: true}  # which is what lets the tables take so strong an L2
train:
  epochs: 30
  patience: 5
  plateau_factor: 1  # the rates stay, and averaging the weights takes out the noise
  batch_size: 2048
  dense: {lr: 0.001}
  deep: {lr: 0.01, l2: 0.1}
  wide: {l2: 0.1}
