# Lian et al. (2018), second study: models that combine explicit and implicit interactions.
base: criteo
output: runs/study_combined
sweep:
  model.name: [lr, fm, dnn, dcn, wide_deep, pnn, deepfm, xdeepfm]
  seed: [0, 1, 2]
