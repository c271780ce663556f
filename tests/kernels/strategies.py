"""Tensors of any shape, layout, alignment and dtype, filled with random bytes."""

import dataclasses
import math
import os

import hypothesis
import torch
from hypothesis import strategies as st

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.float8_e4m3fn,
    torch.uint16,
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.int64,
    torch.float64,
    torch.complex64,
    torch.complex128,
]
examples = hypothesis.settings(max_examples=15 if os.environ.get("TRITON_INTERPRET") else 60)
dtypes = st.sampled_from(DTYPES)
shapes = (
    st.one_of(
        st.lists(st.integers(1, 4), max_size=7),
        st.lists(st.sampled_from([0, 1, 2, 3, 8, 16, 33]), max_size=3),
        st.tuples(st.integers(1, 3), st.sampled_from([1023, 1024, 4096, 4099])),  # around the edges of tiles
    )
    .filter(lambda shape: math.prod(shape) <= 13000)
    .map(tuple)
)


@dataclasses.dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    def storage(self):
        """Random bytes that end where the tensor does, so that the sanitizer sees any access past it."""
        span = 0 if 0 in self.shape else 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        limit = 2 if self.dtype == torch.bool else 256
        return torch.randint(limit, (max(self.offset + span, 1) * self.dtype.itemsize,), dtype=torch.uint8)

    def view(self, storage):
        return storage.view(self.dtype).as_strided(self.shape, self.strides, self.offset)

    def span(self, storage):
        """The bytes of a dense tensor."""
        return storage[self.offset * self.dtype.itemsize :][: math.prod(self.shape) * self.dtype.itemsize]


@st.composite
def layouts(draw, shape=None, dtype=None, *, gaps=False, expanded=False):
    shape = draw(shapes) if shape is None else shape
    axes = list(reversed(range(len(shape))))
    strides, stride = [0] * len(shape), 1
    for axis in draw(st.just(axes) | st.permutations(axes)):
        if expanded and draw(st.integers(0, 5)) == 5:
            continue
        if gaps:
            stride = draw(st.sampled_from([stride, stride, stride, stride + 1, stride * 2]))
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return Layout(shape, tuple(strides), draw(st.sampled_from([0, 0, 1, 2, 4, 8, 16])), dtype or draw(dtypes))


@st.composite
def pairs(draw):
    shape, dtype = draw(shapes), draw(dtypes)
    return draw(layouts(shape, dtype, gaps=True)), draw(layouts(shape, dtype, gaps=True, expanded=True))
