"""The backbone `hf`: a model of timm, transformers or sentence-transformers, run by its own library."""
