"""Pipeline-parallel training: each rank runs some of a model's layers."""

from ._pipeline import Pipeline
from ._split import count_flops, split_sequential

__all__ = ["Pipeline", "count_flops", "split_sequential"]
