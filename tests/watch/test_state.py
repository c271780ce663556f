"""What forward and its hooks leave behind."""

import collections
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.oracle import HOME, randn
from tests.watch.trials import Box, build, compare, labelled, like_one_device, rows, table

# Tensors


@like_one_device(args=rows(10, 3), calls=3, codes=table(4, 5), counts=torch.ones(4))
def test_a_codebook(net, x):
    h = net.lin(x)
    chosen = F.one_hot(torch.cdist(h, net.codes).argmin(1), 4).to(h)
    nearest = chosen @ net.codes.clone()
    net.counts.data.mul_(0.9).add_(chosen.sum(0), alpha=0.1)
    net.codes.data = 0.9 * net.codes + 0.1 * chosen.T @ h.detach() / net.counts[:, None]
    return h + (nearest - h).detach()


@like_one_device(queue=torch.zeros(32, 5), cursor=torch.tensor(0))
def test_a_queue(net, x):
    h, at = net.lin(x), int(net.cursor)
    scores = h @ net.queue.clone().T
    net.queue[at : at + len(h)] = h.detach()
    net.cursor += len(h)
    return scores


@like_one_device(args=labelled, bank=table(5, 5))
def test_a_memory_bank(net, x, labels):
    net.bank.index_add_(0, labels, net.lin(x).detach())
    return net.lin(x) * net.bank[labels]


@like_one_device(args=lambda _: (torch.randperm(8).to(HOME),), words=nn.Embedding(8, 5, max_norm=0.5))
def test_an_embedding_that_clips_what_it_looks_up(net, words):
    return net.words(words)


@like_one_device(centre=torch.zeros(5))
def test_a_running_mean_that_is_assigned(net, x):
    h = net.lin(x) - net.centre
    net.centre = net.centre + 0.5 * h.detach().mean(0)
    return h


@like_one_device(False, calls=3, teacher=nn.Linear(3, 5).requires_grad_(False))
def test_a_teacher_that_follows_the_student(net, x):
    for own, student in zip(net.teacher.parameters(), net.lin.parameters(), strict=True):
        own.data.lerp_(student.data, 0.3)
    return net.lin(x) - net.teacher(x)


@like_one_device(calls=3, shift=nn.Parameter(torch.zeros(5)), is_ready=torch.tensor(False))
def test_a_layer_that_starts_from_its_first_batch(net, x):
    if not net.is_ready:
        net.shift.data.copy_(-net.lin(x).mean(0))
        net.is_ready.fill_(True)
    return net.lin(x) + net.shift


@like_one_device(norm=nn.InstanceNorm1d(4, track_running_stats=True), args=rows(8, 4, 3))
def test_instance_norm_with_running_statistics(net, x):
    return net.norm(net.lin(x))


@like_one_device(args=lambda _: (randn(8, 3).requires_grad_(),))
def test_a_weight_that_gets_new_memory_after_its_use(net, x):
    h = net.lin(x.sin() * net.lin.bias[:3])
    net.lin.weight.data = net.lin.weight.data * 0.5
    return h


@like_one_device(args=rows(8, 3, 4), conv=nn.Conv1d(3, 3, 2), first=nn.Linear(4, 4))
def test_a_weight_that_is_clipped_through_data_after_its_use(net, x):
    h = net.conv(net.first(x))
    net.conv.weight.data.clamp_(-0.1, 0.1)
    return h


@like_one_device(noise=torch.zeros(1))
def test_a_buffer_that_is_resized_to_the_batch(net, x):
    return net.lin(x * net.noise.resize_as_(x).fill_(2).sum())


@like_one_device(calls=3, head=nn.Linear(5, 2))
def test_a_weight_that_forward_freezes(net, x):
    output = net.head(net.lin(x))
    net.head.weight.requires_grad_(False)
    return output


# Attributes


@like_one_device(calls=3, potential=0.0)
def test_a_potential_for_each_row(net, x):
    potential = 0.9 * net.potential + net.lin(x)
    spike = torch.sigmoid(4 * (potential - 1))
    net.potential = (potential * (1 - spike)).detach()
    return spike


@like_one_device(args=rows(8, 4, 3), calls=3, lstm=nn.LSTM(3, 5, batch_first=True), hidden=None)
def test_a_recurrent_state_from_call_to_call(net, x):
    output, hidden = net.lstm(x, net.hidden)
    net.hidden = tuple(own.detach() for own in hidden)
    return output


@like_one_device(potentials={})
def test_potentials_in_a_dict(net, x):
    net.potentials[0] = x.new_zeros(len(x), 5)
    for _ in range(3):
        net.potentials[0] = 0.9 * net.potentials[0] + net.lin(x)
    return net.potentials[0].sigmoid()


@like_one_device(activity=0.0, attention=None)
def test_things_left_for_the_caller(net, x):
    net.skip = net.lin(x)
    net.aux, net.attention = net.skip.square().mean(), net.skip.softmax(1).detach()
    net.activity = float(net.skip.detach().abs().mean())
    return net.skip.tanh() + net.skip


@like_one_device(seen=0)
def test_a_count_of_rows_that_drives_a_warm_up(net, x):
    count, _ = x.shape
    net.seen += count
    return net.lin(x) * min(1.0, net.seen / 100)


@like_one_device(False, calls=3, steps=0, clock={"steps": 0}, tally=collections.Counter(), ticks=np.zeros(1))
def test_counts_of_calls(net, x):
    net.steps += 1
    net.clock["steps"] += 1
    net.tally["calls"] += 1
    net.ticks += 1
    return net.lin(x) * (net.steps + net.clock["steps"] + net.tally["calls"] + float(net.ticks[0]))


def test_a_count_in_a_closure_and_one_on_a_class():
    def make():
        steps = 0

        class Clock:
            ticks = 0

        def forward(net, x):
            nonlocal steps
            steps += 1
            Clock.ticks += 1
            return net.lin(x) * steps * Clock.ticks

        return build(forward)

    assert not compare(make, rows(8, 3), calls=3).ran_once


@like_one_device("sets an attribute of a weight", calls=3)
def test_rows_left_on_a_weight(net, x):
    old, net.lin.weight.last = getattr(net.lin.weight, "last", 0), x
    return net.lin(x + old)


def blank_some(net, _):
    for own in net.states:
        own[1:3] = 0


@like_one_device(args=lambda call: (randn(8 - call // 2, 3),), calls=3, before=blank_some, states=[])
def test_states_that_the_caller_edits_between_calls(net, x):
    h = net.lin(x) + sum(own[: len(x)] for own in net.states)
    net.states.append(h.detach())
    return h.sin()


@like_one_device(helper=None)
def test_a_helper_made_in_forward(net, x):
    if net.helper is None:
        net.helper = Box(offset=net.lin.bias.detach().clone())
    return net.lin(x) - net.helper.offset


@like_one_device(calls=3, history=collections.deque(maxlen=2))
def test_the_features_of_earlier_batches(net, x):
    h = net.lin(x) + sum(net.history)
    net.history.append(h.detach())
    return h


@like_one_device("too large to compare", calls=3, bank=np.ones((1025, 1024), np.float32))
def test_a_large_array_that_decays(net, x):
    net.bank[-1] *= 0.5
    return net.lin(x) * float(net.bank[-1, 0])


@like_one_device(False, calls=3, bank=np.ones((1025, 1024), np.float32), words={n: [n] for n in range(4100)})
def test_large_state_that_is_only_read(net, x):
    return net.lin(x) * float(net.bank[-1, 0]) * net.words[7][0]


@like_one_device("too large to compare", calls=3, uses={n: Box(count=0) if n == 7 else None for n in range(4100)})
def test_a_member_of_a_large_dict_that_counts(net, x):
    net.uses[7].count += 1
    return net.lin(x) * net.uses[7].count


@like_one_device(
    "statistic",
    calls=4,
    before=lambda net, call: net.losses.append(call // 3),
    losses=collections.deque([0] * 4100, 4100),
)
def test_a_branch_on_the_end_of_a_long_history(net, x):
    return net.lin(x - x.mean(0) if net.losses[-1] else x)


@like_one_device(calls=3, offsets=[0.0] * 5000)
def test_a_long_list_that_gains_a_tensor(net, x):
    h = net.lin(x) + net.offsets[7]
    net.offsets[7] = net.lin.bias.detach().clone()
    return h


@like_one_device(calls=3, masks={})
def test_a_cache_by_shape(net, x):
    if x.shape not in net.masks:
        net.masks[x.shape] = torch.ones_like(x).cumsum(1)
    return net.lin(x * net.masks[x.shape])


@functools.cache
def ramp(count, device):
    return torch.arange(count, device=device)[:, None]


@like_one_device()
def test_a_cached_function_of_the_batch_size(net, x):
    return net.lin(x) * ramp(x.size(0), x.device)


@like_one_device(False, lambda call: (randn(8, 2 + call, 3),), 3, positions=None)
def test_a_cache_that_grows_with_the_length(net, x):
    if net.positions is None or len(net.positions) < x.size(1):
        net.positions = torch.arange(x.size(1)).to(x).sin()
    return net.lin(x) * net.positions[: x.size(1), None]


# Hooks


def hooked(hook):
    """For `setup`: the hook is given `net.found`, and what a forward hook is."""
    return lambda net: net.lin.register_forward_hook(functools.partial(hook, net.found))


@like_one_device(setup=hooked(lambda found, layer, args, output: found.update(lin=output.detach())), found={})
def test_a_hook_that_keeps_an_activation(net, x):
    return net.lin(x).tanh()


@like_one_device(setup=hooked(lambda found, layer, args, output: setattr(layer, "kept", args[0])), found={})
def test_a_hook_that_leaves_the_input_on_its_layer(net, x):
    return net.lin(x).tanh()


@like_one_device(setup=hooked(lambda found, layer, args, output: found.update({layer: len(found)})), found={})
def test_a_hook_that_files_under_its_layer(net, x):
    return net.lin(x).tanh()


@like_one_device(setup=hooked(lambda found, layer, args, output: found.append(output.numel())), found=[])
def test_a_hook_that_counts_operations(net, x):
    return net.lin(x).tanh()


def keep_gradient(found, layer, args, output):
    output.register_hook(found.append)


@like_one_device(setup=hooked(keep_gradient), found=[])
def test_a_hook_that_keeps_a_gradient(net, x):
    return net.lin(x).tanh()


@like_one_device(found=[])
def test_a_hook_that_forward_adds_and_removes(net, x):
    with net.lin.register_forward_hook(lambda layer, args, output: net.found.append(output.detach())):
        return net.lin(x)


@like_one_device(calls=5, is_set=torch.tensor(False), shift=torch.zeros(3))
def test_a_flag_that_forward_moves_to_the_host(net, x):
    """As nflows' ActNorm does."""
    if not net.is_set:
        net.shift.copy_(x.mean(0))
        net.is_set.data = torch.tensor(True)
    return net.lin(x - net.shift)


@pytest.mark.parametrize("options", [{}, {"micro_batch": 1}])
@pytest.mark.parametrize("counts", [False, True])
def test_a_number_in_a_buffer_on_the_host(counts, options):
    def make():
        net = build(lambda net, x: net.lin(x) * (net.scale.add_(1) if counts else net.scale).clone())
        net.register_buffer("scale", torch.tensor(2.0))
        return net

    assert counts or not compare(make, rows(8, 3), 5, lambda net, _: net.scale.mul_(1.5), **options).ran_once
    compare(make, rows(8, 3), 5, **options)
