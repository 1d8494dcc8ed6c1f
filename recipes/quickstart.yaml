# Blend 12 image models that predict how popular a pet's photograph is.
labels: {path: quickstart/labels.csv, id: id, target: pawpularity}
candidates:
  use: predictions
  files: quickstart/oof
  test: quickstart/test
submission: {sample: quickstart/sample_submission.csv}
metric: rmse
search: greedy_blend  # the paper's search; omit it for auto, the default
holdout: 5
seed: 0
