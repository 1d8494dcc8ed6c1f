# Classify bean leaves by concatenating two pretrained backbones' embeddings; set candidates.path=DIR.
#
# DIR has one subdirectory of images per class. The dataset is the iBean photographs of the AIR Lab at
# Makerere University and NaCRRI, which are not included:
#
#   ensembler run beans candidates.path=beans/train candidates.test=beans/test
#   ensembler embed beans candidates.path=beans/train --out embeddings    # only extract embeddings
candidates:
  use: images
  path: beans/train
  backbones:
    - {use: ResNet18, weights: "hf:timm/resnet18.a1_in1k"}
    - use: DINOv2Small
      weights: "hf:facebook/dinov2-small"
      views: {size: [112, 168], flip: [false, true]}
  views: {height: [160, 224], width: [160, 224], flip: [false, true]}
metric: accuracy
