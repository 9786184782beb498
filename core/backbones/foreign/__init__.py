"""Weights that other libraries saved: transformers, timm, and the training code of published methods."""
