model:
  name: neural_ffm
  dim: 4
  embedding_dropout: 0.0
  linear: {}
  dnn: {}
