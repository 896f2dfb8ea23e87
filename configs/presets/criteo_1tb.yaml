# Criteo's terabyte logs, for `xdeepfm plan`. The sizes are those of MLPerf's DLRM benchmark, which
# caps a table at 40 million rows.
base: criteo
output: runs/criteo_1tb
features:
  C1: {max_size: 39884406}
  C2: {max_size: 39043}
  C3: {max_size: 17289}
  C4: {max_size: 7420}
  C5: {max_size: 20263}
  C6: {max_size: 3}
  C7: {max_size: 7120}
  C8: {max_size: 1543}
  C9: {max_size: 63}
  C10: {max_size: 38532951}
  C11: {max_size: 2953546}
  C12: {max_size: 403346}
  C13: {max_size: 10}
  C14: {max_size: 2208}
  C15: {max_size: 11938}
  C16: {max_size: 155}
  C17: {max_size: 4}
  C18: {max_size: 976}
  C19: {max_size: 14}
  C20: {max_size: 39979771}
  C21: {max_size: 25641295}
  C22: {max_size: 39664984}
  C23: {max_size: 585935}
  C24: {max_size: 12972}
  C25: {max_size: 108}
  C26: {max_size: 36}
dataset:
  min_count: 1
model:
  dim: 128
train:
  epochs: 1
  batch_size: 65536
  deep: {optimizer: rowwise_adagrad}
