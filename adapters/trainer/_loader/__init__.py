"""Loaders that give each sample to exactly one rank in each epoch."""

from .dealing import Batch
from .loader import Loader
from .options import get_loader

__all__ = ["Batch", "Loader", "get_loader"]
