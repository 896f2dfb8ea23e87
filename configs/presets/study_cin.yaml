# Lian et al. (2018), third study: the CIN's depth, width and activation, one at a time.
base: criteo
output: runs/study_cin
sweep:
  - model.cin.layers: [[100], [100, 100], [100, 100, 100], [100, 100, 100, 100]]
    seed: [0, 1, 2]
  - model.cin.layers: [[20, 20, 20], [40, 40, 40], [200, 200, 200]]
    seed: [0, 1, 2]
  - model.cin.layers: [[100, 100, 100]]
    model.cin.activation: [sigmoid, tanh, relu]
    seed: [0, 1, 2]
