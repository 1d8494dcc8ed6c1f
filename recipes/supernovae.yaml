# Stack 12 models that classify supernovae and other variable objects by their light curves.
labels: {path: supernovae/labels.csv, id: object_id, target: target}
candidates: {use: predictions, files: supernovae/oof}
metric: log_loss
