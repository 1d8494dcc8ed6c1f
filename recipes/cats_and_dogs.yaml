# The concat paper's example, EfficientNetB0 at twelve sizes; set candidates.path=DIR.
#
# DIR holds 8,000 photographs from Kaggle's Dogs vs. Cats, which are not included, in one subdirectory per class.
# The paper's own sizes are among the views. Its weights were Keras's: for those, set `weights: imagenet`.
candidates:
  use: images
  path: cats_and_dogs/train
  backbones: [{use: EfficientNetB0, weights: "hf:timm/efficientnet_b0.ra_in1k"}]
  views:
    - {height: [160, 224, 286], width: [160, 202, 224]}
    - {height: 300, width: 315}
    - {size: [128, 192]}
metric: accuracy
search: {use: greedy_concat, head: paper, screen: false}
