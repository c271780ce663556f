"""Every rule on numbers: the calls that torch's op samples make, forward and backward, cut on each operand's axes."""

import collections
import contextlib
import functools
import itertools
import random
import warnings

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dpfast import rules
from dpfast.rules import Cut, Pool
from dpfast.rules.table import POINTWISE, RULES, entry_of
from tests.rules import calls, layers
from tests.rules.shards import Own, by_name, counts_up, on_shards, shard_calls

# The values of these cannot be compared, so only their shapes are.
UNREPEATABLE = ("empty", "rrelu_with_noise")


@functools.cache
def op_infos():
    # Importing torch's test suite forbids setting backend flags, for the whole process.
    with torch.backends.__allow_nonbracketed_mutation(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


class Recorder(TorchDispatchMode):
    """Keeps the calls that have a rule, one for each form of arguments."""

    def __init__(self):
        super().__init__()
        self.calls = collections.defaultdict(dict)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = self.record(op, args, kwargs or {})
        return result.zero_() if "empty" in op.__name__ else result  # or later calls would have what the heap held

    def record(self, op, args, kwargs):
        if not entry_of(op):
            return op(*args, **kwargs)
        given = by_name(op, args, kwargs)
        tensors = [tensor for _, tensor in rules.operands(given)]
        if any(t.layout != torch.strided or t.numel() > 20_000 for t in tensors) or all(t.numel() < 2 for t in tensors):
            return op(*args, **kwargs)
        form = str([(v.shape, v.dtype) if isinstance(v, Tensor) else v for v in tree_leaves(given)])
        copied = self.calls[op].get(form) or tree_map_only(Tensor, lambda t: t.detach().clone(), given)
        result = op(*args, **kwargs)
        self.calls[op][form] = copied
        return result

    def run(self, function, *args, **kwargs):
        with self:
            results = [r for r in tree_leaves(function(*args, **kwargs)) if isinstance(r, Tensor) and r.requires_grad]
        gradients = [torch.randn_like(result) for result in results]
        with self:
            torch.autograd.backward(results, gradients)


def recorded(infos, samples):
    """The calls of at most so many samples of each op, and our own."""
    recorder = Recorder()
    for call in calls.CALLS:
        recorder.run(call)
    for info in infos:
        dtype = next(
            (d for d in (torch.float64, torch.float32, torch.int64) if d in info.supported_dtypes("cpu")), None
        )
        grad = dtype is not None and info.supports_autograd and dtype.is_floating_point
        with contextlib.suppress(Exception):  # some samples do not run, which the count of entries would show
            for sample in itertools.islice(
                info.sample_inputs("cpu", dtype, requires_grad=grad, set_seed=False), samples
            ):
                with contextlib.suppress(Exception):
                    recorder.run(info.op, sample.input, *sample.args, **sample.kwargs)
                if info.inplace_variant:
                    with contextlib.suppress(Exception), torch.no_grad():
                        recorder.run(info.inplace_variant, sample.input.clone(), *sample.args, **sample.kwargs)
    return recorder.calls


def ways_to_cut(length):
    """Each as `outer` and the shards' rows. They are uneven, and the last has one row."""
    for outer, rows in itertools.product((1, 2, 3, 5), {2, 3, length}):
        if rows > 1 and length % (outer * rows) == 0:
            yield outer, [rows - 1, 1] if rows < 5 else [rows - 3, 2, 1]


def agrees(op, given, leads, cut, sizes):
    """Compare the shards' results with the whole, if the table has a rule for this cut. Returns whether it has."""
    named = rules.bind(op, (), given)
    layout = rules.find(
        op, named, lambda t: cut if any(t is lead for lead in leads) else None, sum(sizes), addends=True
    )
    if layout is None or not counts_up(layout) or depends_on_shards(op, named, cut):
        return False
    wanted = tree_leaves(op(**tree_map_only(Tensor, torch.clone, given)))
    found, places, _ = on_shards(op, given, layout, sizes)
    is_random = torch.Tag.nondeterministic_seeded in op.tags and "dropout_p" not in named
    for ours, theirs, place in zip(found, wanted, places, strict=True):
        if isinstance(ours, Own):
            continue
        if is_random or any(word in op.__name__ for word in UNREPEATABLE):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        elif place is Pool.SUM and theirs.dtype == torch.float32:
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, equal_nan=True)  # the order differs
        else:
            torch.testing.assert_close(ours, theirs, equal_nan=True)
    assert_a_lane_is_told_no_other(op, given, leads, layout, sizes)
    return True


def assert_a_lane_is_told_no_other(op, given, leads, layout, sizes):
    """Asked with one shard's tensors, the table gives the whole batch's results, or no layout."""
    for size, named in zip(sizes, shard_calls(given, layout, sizes), strict=True):
        both = zip(rules.operands(given), rules.operands(named), layout.operands, strict=True)
        cuts = {id(part): cut for (_, whole), (_, part), cut in both if any(whole is lead for lead in leads)}
        found = rules.find(op, rules.bind(op, (), named), lambda t, cuts=cuts: cuts.get(id(t)), size, addends=True)
        assert found is None or found.results == layout.results


def depends_on_shards(op, named, cut):
    """test_layers.py has the calls that take BatchNorm's statistics from a shard, or a shard's own results."""
    name = rules.name_of(op)
    if "batch_norm" in name:
        return cut.axis != 1 and named.get("training", named.get("train", named.get("update", "with_update" in name)))
    return named.get("dropout_p") or ("backward" in name and any(word in name for word in ("ctc", "bag", "rnn")))


def trials(given):
    tensors = [tensor for _, tensor in rules.operands(given)]
    for lead in tensors:
        alike = [tensor for tensor in tensors if tensor.shape == lead.shape]
        for leads in [[lead], alike] if len(alike) > 1 and lead is alike[0] else [[lead]]:
            for axis, length in enumerate(lead.shape):
                yield from ((given, leads, Cut(axis, outer), sizes) for outer, sizes in ways_to_cut(length))


def sweep(infos, samples, most):
    """Try at most `most` cuts of each op. Returns the entries that ran, each with whether `outer` was above 1."""
    wrong, tried, dice = [], set(), random.Random(0)
    for op, forms in recorded(infos, samples).items():
        cases, entry = [case for given in forms.values() for case in trials(given)], entry_of(op)
        dice.shuffle(cases)
        left = dict.fromkeys((False, True), max(most // 10, 1) if RULES[entry] is RULES[POINTWISE] else most)
        for given, leads, cut, sizes in cases:
            try:
                if left[cut.outer > 1] and agrees(op, given, leads, cut, sizes):
                    left[cut.outer > 1] -= 1
                    tried.add((entry, cut.outer > 1))
            except Exception as error:  # noqa: BLE001 - all wrong ops are listed at once
                shapes = tree_map_only(Tensor, lambda tensor: tensor.shape, given)
                wrong.append(f"{op} of {shapes}, with {leads[0].shape} as {cut} in {sizes}: {error!r:.200}")
                break
    assert not wrong, "\n".join(wrong)
    return tried


@pytest.mark.filterwarnings("ignore")
def test_each_rule_gives_the_whole_ops_result():
    tried = sweep(random.Random(0).sample(op_infos(), 50), samples=3, most=3)
    untried = {(RULES[entry].__name__, blocks) for entry in RULES.keys() - layers.ENTRIES for blocks in (False, True)}
    assert sorted(untried - {(RULES[entry].__name__, blocks) for entry, blocks in tried}) == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_each_op_in_the_table_gives_the_whole_ops_result():
    tried = sweep(op_infos(), samples=20, most=20)
    assert sorted(RULES.keys() - {entry for entry, _ in tried} - layers.ENTRIES) == []


def test_the_sweep_finds_a_wrong_rule(monkeypatch):
    monkeypatch.setattr(calls, "CALLS", [lambda: calls.x(4, 6).cumsum(1)])
    monkeypatch.setitem(RULES, "cumsum", RULES[POINTWISE])
    with pytest.raises(AssertionError, match=r"aten.cumsum.default .* as Cut\(axis=1"):
        sweep([], samples=0, most=50)
