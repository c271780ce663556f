"""Matrix products."""

from __future__ import annotations

from .layout import Call, Layout, Pool, require
from .table import rule

_FORMULAS = {"mm": "mk kn mn", "addmm": "mk kn mn", "bmm": "bmk bkn bmn", "baddbmm": "bmk bkn bmn"}
_FORMULAS |= {"mv": "mk k m", "addmv": "mk k m", "dot": "k k ", "vdot": "k k "}


@rule(" ".join(_FORMULAS))
def product(c: Call) -> Layout:
    """Rows on an axis that the result lacks give a sum, which is how a weight gets its gradient."""
    *factors, output = _FORMULAS[c.name].split(" ")
    added = [tensor for _, tensor in c.operands[:-2]]
    letter = [*[output] * len(added), *factors][c.position][c.back]
    places = [factor.index(letter) if letter in factor else None for factor in factors]
    for place, (_, tensor) in zip(places, c.operands[-2:], strict=True):
        require(place is None or tensor.shape[place] == c.length)
    if letter not in output:
        require(not added)
        return c.layout(places, Pool.SUM)
    back = output.index(letter) - len(output)
    return c.layout([*(c.beside(tensor, back) for tensor in added), *places], back)
