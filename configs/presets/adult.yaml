# UCI Adult (Becker and Kohavi): adult.data and adult.test as they are published.
output: runs/adult
data:
  columns: [age, workclass, fnlwgt, education, education_num, marital_status, occupation,
            relationship, race, sex, capital_gain, capital_loss, hours_per_week, native_country,
            income]
  label: income
  positive: [">50K", ">50K."]  # the test file's labels end in a dot
  negative: ["<=50K", "<=50K."]
  missing: "?"
features:
  age: {kind: numeric}
  workclass: {kind: categorical}
  education: {kind: categorical}
  marital_status: {kind: categorical}
  occupation: {kind: categorical}
  relationship: {kind: categorical}
  race: {kind: categorical}
  sex: {kind: categorical}
  capital_gain: {kind: categorical}  # it takes few values, and neighbours are unalike
  capital_loss: {kind: categorical}
  hours_per_week: {kind: numeric}
  native_country: {kind: categorical}
train:
  batch_size: 256
