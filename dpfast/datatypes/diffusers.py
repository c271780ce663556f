"""The latent distributions that diffusers' autoencoders return. Its other outputs are plain mappings."""

from __future__ import annotations

from .registry import DataType


def describe(cls: type) -> DataType | None:
    """They share no base class. Each keeps its mean, its spread and the like as attributes, with the batch first."""
    return DataType(by_members=True) if any(base.__name__.endswith("Distribution") for base in cls.__mro__) else None
