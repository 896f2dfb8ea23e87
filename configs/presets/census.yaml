# UCI Census-Income (KDD), with columns named V1 to V42. Two tasks, as in the MMoE paper: an income
# over 50,000, and never having married. Education (V5) is left out, as it is there.
output: runs/census
data:
  label: V42
  positive: "50000+."
tasks:
  never_married:
    label: V8
    weight: 0.5  # it is learned sooner than income, and would overfit first
    positive: Never married
    negative: [Divorced, Married-A F spouse present, Married-civilian spouse present,
               Married-spouse absent, Separated, Widowed]
features:
  V1: {kind: numeric}
  V2: {kind: categorical}
  V3: {kind: categorical}
  V4: {kind: categorical}
  V6: {kind: numeric}
  V7: {kind: categorical}
  V9: {kind: categorical}
  V10: {kind: categorical}
  V11: {kind: categorical}
  V12: {kind: categorical}
  V13: {kind: categorical}
  V14: {kind: categorical}
  V15: {kind: categorical}
  V16: {kind: categorical}
  V17: {kind: numeric}
  V18: {kind: numeric}
  V19: {kind: numeric}
  V20: {kind: categorical}
  V21: {kind: categorical}
  V22: {kind: categorical}
  V23: {kind: categorical}
  V24: {kind: categorical}
  V25: {kind: numeric}
  V26: {kind: categorical}
  V27: {kind: categorical}
  V28: {kind: categorical}
  V29: {kind: categorical}
  V30: {kind: categorical}
  V31: {kind: numeric}
  V32: {kind: categorical}
  V33: {kind: categorical}
  V34: {kind: categorical}
  V35: {kind: categorical}
  V36: {kind: categorical}
  V37: {kind: categorical}
  V38: {kind: categorical}
  V39: {kind: categorical}
  V40: {kind: numeric}
  V41: {kind: categorical}
  # Sums of money take few values, and neighbours are unalike, so each is a category too.
  gains: {kind: categorical, column: V17}
  losses: {kind: categorical, column: V18}
train:
  epochs: 12
  deep: {l2: 0.00003}
  wide: {lr: 0.3, l2: 0.000003, eps: 0.001}
by_model:
  xdeepfm:
    model: {sharing: mmoe}
