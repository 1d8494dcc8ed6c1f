# The blending paper's pipeline on bean leaves, in minutes on a CPU; set candidates.path=DIR.
#
# It fine-tunes the last block of EfficientNetB0 in five folds, predicts at eight views, and blends them. The data
# are the iBean photographs of the AIR Lab at Makerere University and NaCRRI, which are not included:
#
#   ensembler run beans_blend candidates.path=beans/train candidates.test=beans/test
candidates:
  use: images
  path: beans/train
  backbones: [{use: EfficientNetB0, weights: "hf:timm/efficientnet_b0.ra_in1k"}]
  train: {folds: 5, size: [160, 160], epochs: 4, layers: 10}
  views: {height: [160, 192], width: [160, 192], flip: [false, true]}
metric: accuracy
search: greedy_blend
