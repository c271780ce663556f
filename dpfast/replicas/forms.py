"""All that a call reads of the module's tensors besides their values and addresses.

In Python that takes a pass over hundreds of tensors for each property. torch checks them all in one, so a snapshot
takes over the last one's answers if nothing has changed.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import _torch

PLAIN_TENSORS = frozenset({Tensor, nn.Parameter})
_form_of = operator.attrgetter("dtype", "shape", "layout")
_needs_grad = operator.attrgetter("requires_grad")


class TensorForms:
    """It holds none of the tensors.

    Attributes:
        memory: What decides how they lie in a bucket.
        key: A hash of what decides whether forward records a gradient, and whether `float()` and `contiguous()` give it
            a tensor itself, to which it may write.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.ids = list(map(id, tensors))
        self.needs_grad = list(map(_needs_grad, tensors))
        self.has_subclasses = not PLAIN_TENSORS.issuperset(map(type, tensors))
        forms = list(map(_form_of, tensors))
        dtypes, _, layouts = zip(*forms, strict=True) if forms else ((), (), ())
        are_strided = set(layouts) <= {torch.strided}
        if are_strided:
            strides, contiguous = list(map(Tensor.stride, tensors)), list(map(Tensor.is_contiguous, tensors))
        else:  # compressed sparse layouts do not say
            strides = [own.stride() if _torch.is_strided(own) else () for own in tensors]
            contiguous = [_torch.is_strided(own) and own.is_contiguous() for own in tensors]
        self.memory = forms, strides, list(map(Tensor.is_conj, tensors))
        self.key = hash((*self.needs_grad, *dtypes, *contiguous))
        self._check = _torch.tensor_check(tensors) if are_strided and not self.has_subclasses else None

    def describe(self, tensors: Sequence[Tensor]) -> bool:
        """Whether all this still holds. False may also mean that it cannot tell."""
        return self._check is not None and list(map(id, tensors)) == self.ids and self._check(*tensors)
