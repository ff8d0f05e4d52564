"""Data-parallel training of image classifiers. Importing this package does not import torch."""
