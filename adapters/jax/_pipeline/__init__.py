"""Pipeline-parallel training: each rank runs some of a model's layers."""

from ._layers import Layer, split_sequential
from ._pipeline import Pipeline

__all__ = ["Layer", "Pipeline", "split_sequential"]
