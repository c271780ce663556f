"""Joins NumPy arrays as tensors are joined. NumPy is imported only once forward has returned one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..tree import Path
from .messages import mismatch, require_one_shape
from .tensors import TensorJoiner


def join_arrays(arrays: list[Any], path: Path, rule: Any, tensors: TensorJoiner) -> Any:
    import numpy as np

    if isinstance(rule, (Mapping, tuple, list)):
        raise ValueError(f"out_dims has {rule!r} for {path}, which is one array. Give one axis.")
    if any(array.ndim != arrays[0].ndim for array in arrays):
        raise mismatch(path, [list(array.shape) for array in arrays])
    if rule == "sum":
        require_one_shape(arrays, path)
        return np.sum(arrays, axis=0)
    dim = tensors.axis(arrays[0].shape, path, rule)
    longest = np.max([array.shape for array in arrays], axis=0)
    gaps = [[(0, 0 if axis == dim else gap) for axis, gap in enumerate(longest - array.shape)] for array in arrays]
    if np.any(gaps):
        if tensors.options.pad_value is None:
            raise ValueError(
                f"{path} has shapes {[list(array.shape) for array in arrays]} in the lanes, which differ beyond "
                f"axis {dim}. To pad them to the longest, pass pad_value=0."
            )
        fill = tensors.options.pad_value
        arrays = [np.pad(array, gap, constant_values=fill) for array, gap in zip(arrays, gaps, strict=True)]
    return np.concatenate(arrays, dim)
