"""Fine-tunes backbones with cross-validation. Their out-of-fold predictions for each view are the candidates."""
