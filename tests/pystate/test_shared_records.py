"""A record that forward reaches only indirectly gets what one device would put there."""

import contextvars
import functools
import types
import weakref

import pytest
from torch.testing import assert_close

from tests.oracle import EXACT, Function, randn, wrap


class Record:
    """It can be referred to weakly."""

    def __init__(self):
        self.rows = []


def cached(record):
    records = [record]
    get = functools.lru_cache(lambda: records.pop())
    get()  # now only the cache has it
    return get


@pytest.mark.parametrize(
    "hide",
    [
        weakref.ref,
        cached,
        lambda record: contextvars.ContextVar("record", default=record).get,
        lambda record: functools.partial(types.MappingProxyType({0: record}).get, 0),
    ],
)
def test_it_gets_the_whole_batch_once(hide):
    record, x = Record(), randn(8, 4)
    model = wrap(Function(lambda self, x: self.get().rows.append(x + 1) or x, get=hide(record)))
    for _ in range(2):
        model(x)
    assert_close(record.rows, [x + 1] * 2, **EXACT)
