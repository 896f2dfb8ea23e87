model:
  name: neural_ffm
  dim: 4
  embedding_dropout: 0.0
  linear: {}
  dnn: {}
train:
  deep: {init: 0.1}  # products of smaller vectors are too faint, and the L2 takes them to zero
