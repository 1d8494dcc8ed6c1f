"""Embeds images with backbones, and fine-tunes backbones on images."""
