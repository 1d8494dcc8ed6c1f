# The blending paper's configuration: three backbones, five folds, 1,728 views, nested blending. It needs a GPU.
#
# The data are those of Kaggle's Cassava Leaf Disease Classification, which are not included. Copy this recipe into
# their directory, and run it there:
#
#   ensembler cp cassava && ensembler run cassava.yaml
#
# The paper gives the backbones, the sizes they were trained at, the folds, the search and the number of views. It
# gives neither its grid nor its training settings. This grid holds all five of its members.
labels: {path: train.csv, id: image_id, target: label}
candidates:
  use: images
  path: train_images
  test: test_images
  backbones:
    - {use: EfficientNetB3, train: {size: [300, 300]}}
    - {use: EfficientNetV2S, train: {size: [300, 300]}}
    - {use: ConvNeXtSmall, train: {size: [224, 224]}}
  train:
    folds: 5
    layers: all
    epochs: 10
    label_smoothing: 0.1
    augment: {flip: true, flip_vertical: true, crop: 0.4, brightness: 0.1, contrast: 0.1}
  views:
    height: [224, 255, 285, 300, 330, 360, 390, 420, 450, 480, 510, 540, 570, 600, 625, 655]
    width: [224, 255, 285, 300, 330, 360, 390, 420, 450, 480, 510, 540, 570, 600, 625, 655, 685, 715]
    flip: [false, true]
submission: {sample: sample_submission.csv}
metric: accuracy
search:
  use: nested
  starts: 5
  inner: {use: greedy_blend, step: 0.01, min_gain: 0.0001}
