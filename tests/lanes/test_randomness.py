import contextlib
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dpfast
from dpfast.lanes.randomness import separate_streams
from tests import machine, vgpu
from tests.oracle import EXACT, HOME, Function, linear, randn, stock, wrap

SPREAD = len(set(machine.lanes(4))) == 4


def noise():
    return Function(lambda self, x: self.net(x) * 0 + torch.randn_like(x), net=linear())


def assert_distinct_and_repeatable(call, seed=torch.manual_seed):
    runs = []
    for number in (1, 1, 2):
        seed(number)
        runs.append(torch.cat([call().detach().cpu() for _ in range(3)]))
    assert torch.equal(runs[0], runs[1])
    assert len(torch.cat(runs[1:]).unique()) == 2 * runs[0].numel()


@pytest.mark.parametrize(
    "options",
    [{}, {"micro_batch": 1}, {"balance": [0, 1, 1, 1]}, pytest.param({"graphs": True}, marks=pytest.mark.cuda)],
    ids=str,
)
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [0, 1, 1, 0]], ids=["apart", "shared"])
def test_each_lane_draws_its_own_numbers_from_the_seed(options, order):
    model = dpfast.FastDataParallel(noise(), [machine.lanes(4)[i] for i in order], **options)
    assert_distinct_and_repeatable(lambda: model(torch.zeros(8, 4, dtype=torch.float64)))


def restore(number):
    torch.cuda.set_rng_state(torch.Generator(HOME).manual_seed(number).get_state(), HOME)


def skip_to(number):
    torch.cuda.manual_seed(7)
    torch.cuda.default_generators[0].set_offset(number * 4000)


SEEDINGS = {
    "cuda.manual_seed": torch.cuda.manual_seed,
    "manual_seed_all": torch.cuda.manual_seed_all,
    "the generator": lambda number: torch.cuda.default_generators[0].manual_seed(number),
    "large seeds": lambda number: torch.cuda.manual_seed(number * (2**61 - 1)),
    "set_rng_state": restore,
    "set_offset": skip_to,
}


@pytest.mark.skipif(not SPREAD, reason="needs 4 GPUs")
@pytest.mark.parametrize("seeding", SEEDINGS)
@pytest.mark.parametrize("options", [{}, {"micro_batch": 1}, {"graphs": True}], ids=str)
def test_any_way_of_seeding_changes_every_lanes_noise_and_repeats_it(seeding, options):
    model = wrap(noise(), **options)
    assert_distinct_and_repeatable(lambda: model(torch.zeros(4, 4, dtype=torch.float64)), SEEDINGS[seeding])


@pytest.mark.skipif(not SPREAD, reason="needs 4 GPUs")
def test_seeding_one_other_gpu_changes_the_noise_of_all_but_the_first():
    model, runs = wrap(noise()), []
    for number in (1, 1, 2):
        torch.manual_seed(0)
        torch.cuda.default_generators[2].manual_seed(number)
        runs.append(model(torch.zeros(4, 4, dtype=torch.float64)))
    assert torch.equal(runs[0], runs[1])
    assert (runs[1] != runs[2]).all(1).tolist() == [False, True, True, True]


@pytest.mark.skipif(not SPREAD, reason="needs 4 GPUs")
@pytest.mark.parametrize("forked", [[0], [0, 1, 2, 3]])
def test_fork_rng_gives_its_own_noise_and_leaves_the_later_noise_alone(forked):
    model, x = wrap(noise()), torch.zeros(4, 4, dtype=torch.float64)

    def aside(number):
        with torch.random.fork_rng(forked):
            torch.cuda.manual_seed(number)
            return model(x)

    with torch.random.fork_rng(forked):
        expected = model(x)
    assert (aside(1) != aside(2)).all()
    assert torch.equal(model(x), expected)


def in_a_fork(self, x, seed):
    with torch.random.fork_rng([x.device]):
        torch.manual_seed(seed)
        return torch.randn_like(x)


def from_generator(x, generator):
    return torch.empty_like(x, device=generator.device).normal_(generator=generator).to(x)


SEEDED_INSIDE = {
    "manual_seed": lambda self, x, seed: (torch.manual_seed(seed), torch.randn_like(x))[1],
    "on the host": lambda self, x, seed: (torch.manual_seed(seed), torch.randn(x.shape).to(x))[1],
    "cuda.manual_seed": lambda self, x, seed: (torch.cuda.manual_seed(seed), torch.randn_like(x))[1],
    "set_rng_state": lambda self, x, seed: (restore(seed), torch.randn_like(x))[1],
    "fork_rng": in_a_fork,
    "the default generator": lambda self, x, seed: (
        torch.cuda.default_generators[x.device.index].manual_seed(seed + 1),
        torch.randn_like(x),
    )[1],
    "a new generator": lambda self, x, seed: from_generator(x, torch.Generator(x.device).manual_seed(seed)),
    "the module's generator": lambda self, x, seed: from_generator(x, self.generator.manual_seed(seed)),
}


@pytest.mark.skipif(not SPREAD, reason="needs 4 GPUs")
@pytest.mark.parametrize("seeding", SEEDED_INSIDE)
def test_seeding_inside_forward_gives_each_row_its_own_noise_and_repeats_it(seeding):
    """The first seed is the one that the generators have already."""
    model = wrap(Function(SEEDED_INSIDE[seeding], generator=torch.Generator().manual_seed(0)))
    runs = [model(torch.zeros(4, 4, dtype=torch.float64), seed) for seed in (0, 0, 2)]
    assert torch.equal(runs[0], runs[1])
    assert len(torch.cat(runs[1:]).unique()) == 32
    later = wrap(noise())
    assert_distinct_and_repeatable(lambda: later(torch.zeros(4, 4, dtype=torch.float64)), torch.cuda.manual_seed)


@pytest.mark.skipif(not SPREAD, reason="needs 4 GPUs")
def test_seeding_that_begins_in_a_late_call():
    def forward(self, x):
        if self.step > 2:
            torch.manual_seed(self.step)
        return torch.randn_like(x)

    model = wrap(Function(forward))
    for model.module.step in range(5):
        assert len(model(torch.zeros(4, 4, dtype=torch.float64)).unique()) == 16


class NoisyGradient(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, grad: grad * torch.rand_like(grad))


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.state = torch.cuda.get_rng_state(x.device)
        return x * torch.rand_like(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.random.fork_rng([grad.device]):
            torch.cuda.set_rng_state(ctx.state, grad.device)
            return grad * torch.rand_like(grad)


@pytest.mark.skipif(not SPREAD, reason="needs 4 GPUs")
@pytest.mark.parametrize("function", [NoisyGradient, Recomputed])
def test_each_row_has_its_own_noise_in_backward(function):
    model, x = wrap(Function(lambda _, x: function.apply(x))), randn(4, 4).requires_grad_()
    assert_distinct_and_repeatable(lambda: torch.autograd.grad(model(x).sum(), x)[0])
    assert bool(model.report().ran_once) == (function is NoisyGradient)


def draw_on_each():
    return torch.stack([torch.rand(4, dtype=torch.float64, device=device).cpu() for device in machine.lanes(4)])


@pytest.mark.skipif(not SPREAD, reason="needs 4 GPUs")
@pytest.mark.parametrize(
    ("seed", "outer"), [(torch.manual_seed, True), (torch.manual_seed, False), (torch.cuda.manual_seed, False)]
)
def test_one_thread_that_seeds_between_its_draws_on_all_gpus(seed, outer):
    with separate_streams(machine.lanes(4)) if outer else contextlib.nullcontext():
        assert_distinct_and_repeatable(separate_streams(machine.lanes(4))(draw_on_each), seed)
    assert [generator.get_offset() for generator in torch.cuda.default_generators[1:4]] == [0] * 3


@pytest.mark.skipif(not SPREAD, reason="needs 4 GPUs")
def test_a_state_that_was_saved_inside_forward_does_not_pin_a_lanes_noise():
    with separate_streams(machine.lanes(4)):
        states = torch.cuda.get_rng_state_all()
    torch.cuda.set_rng_state_all(states)
    assert_distinct_and_repeatable(separate_streams(machine.lanes(4))(draw_on_each), torch.cuda.manual_seed)


@pytest.mark.skipif(not SPREAD, reason="needs 4 GPUs")
def test_a_call_that_outlasts_another_threads_keeps_its_lanes_apart():
    inside, go = threading.Event(), threading.Event()
    earlier = threading.Thread(target=separate_streams(machine.lanes(4))(lambda: (inside.set(), go.wait())))
    earlier.start()
    inside.wait()
    with separate_streams(machine.lanes(4)):
        go.set()
        earlier.join()
        assert len(draw_on_each().unique()) == 16
    assert [generator.get_offset() for generator in torch.cuda.default_generators[1:4]] == [0] * 3


@pytest.mark.cuda
def test_only_the_first_gpus_generator_moves_and_only_if_forward_draws():
    def states():
        return [state.tolist() for state in (torch.get_rng_state(), *torch.cuda.get_rng_state_all())]

    quiet, noisy, x = wrap(linear()), wrap(noise()), randn(8, 4)
    before = states()
    quiet(x)
    assert states() == before
    first = noisy(x)
    assert [i for i, state in enumerate(states()) if state != before[i]] == [1]
    torch.cuda.set_rng_state(torch.tensor(before[1], dtype=torch.uint8), HOME)
    assert torch.equal(noisy(x), first)


@pytest.mark.skipif(not SPREAD, reason="needs 4 GPUs")
def test_legacy_draws_the_numbers_of_data_parallel():
    module, x, runs = noise(), randn(8, 4), []
    for model in (wrap(module, legacy=True), stock(module, 4)):
        torch.manual_seed(1)
        runs.append([model(x) for _ in range(2)])
    assert_close(*runs, rtol=0, atol=0)


def uniform(generator, rows):
    return torch.rand(rows, dtype=torch.float64, generator=generator, device=generator.device.type)


GENERATORS = {
    "host": (torch.Generator, uniform),
    "device": (lambda: torch.Generator(HOME), uniform),
    "python": (random.Random, lambda generator, rows: [generator.random() for _ in range(rows)]),
    "numpy": (np.random.RandomState, np.random.RandomState.rand),
}


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize("given", [True, False], ids=["argument", "attribute"])
@pytest.mark.parametrize("by_lane", [False, True], ids=["a draw for each row", "written for replicas"])
def test_a_generator_of_the_users_own_repeats(kind, given, by_lane):
    make, draw = GENERATORS[kind]
    generator = make()

    def on_lane(self, x, generator):
        time.sleep((4 - dpfast.current_lane().index) / 1000)
        return anywhere(self, x, generator)

    def anywhere(self, x, generator):
        return x + torch.as_tensor(draw(generator or self.generator, len(x))).to(x)

    model = wrap(Function(on_lane if by_lane else anywhere, generator=None if given else generator))
    seed = getattr(generator, "manual_seed", None) or generator.seed
    assert_distinct_and_repeatable(lambda: model(randn(4) * 0, generator if given else None), seed)


@pytest.mark.parametrize("kind", GENERATORS)
def test_one_draw_from_the_users_generator_serves_the_whole_batch(kind):
    make, draw = GENERATORS[kind]
    module = Function(lambda self, x: x + torch.as_tensor(draw(self.generator, 1)).to(x), generator=make())
    seed, x, runs = getattr(module.generator, "manual_seed", None) or module.generator.seed, randn(4), []
    for model in (wrap(module), module):
        seed(1)
        runs.append([model(x) for _ in range(3)])
    assert_close(*runs, **EXACT)


@pytest.mark.virtual
def test_rnn_dropout_differs_between_lanes_and_keeps_its_state():
    vgpu.enforce("cudnn")
    model, x = wrap(nn.GRU(4, 8, 2, dropout=0.5, batch_first=True).to(HOME), 2), torch.ones(2, 3, 4)
    first, second = model(x)[0]
    assert not torch.equal(first, second)
    model(x)
    assert not model.report().ran_once
    assert not vgpu._kernels.vgpu_was_reseeded(1)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("hidden", [False, True])
def test_a_checkpoint_around_the_wrapper_draws_the_same_numbers_twice(reentrant, hidden):
    model, scale = wrap(noise()), torch.ones(4, dtype=torch.float64, device=HOME, requires_grad=True)

    def segment(x):
        with torch.autograd.graph.save_on_cpu() if hidden else torch.enable_grad():
            drawn = model(x)
        return drawn * scale

    def step():
        scale.grad = None
        output = checkpoint(
            segment, torch.zeros(8, 4, dtype=torch.float64, requires_grad=True), use_reentrant=reentrant
        )
        output.sum().backward()
        assert_close(scale.grad, output.sum(0), **EXACT)
        return output

    assert_distinct_and_repeatable(step)
    if HOME.type == "cuda":
        assert_distinct_and_repeatable(step, lambda number: (torch.manual_seed(0), torch.cuda.manual_seed(number)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("output", [0, 1])
def test_a_checkpoint_around_a_forward_that_differentiates_does_not_hang(reentrant, output):
    @torch.enable_grad()
    def forward(self, x):
        time.sleep(0.05 * dpfast.current_lane().index)
        x = x if x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad(self.net(x).tanh().sum(), x, create_graph=True)[0]

    module, x, grads = Function(forward, net=linear()), randn(8, 4).requires_grad_(), []
    model = wrap(module, 2, output_device=machine.lanes(2)[output])
    for run in (lambda f, x: checkpoint(f, x, use_reentrant=reentrant), lambda f, x: f(x)):
        module.zero_grad()
        run(lambda x: model(x).square(), x).sum().backward()
        grads.append(module.net.weight.grad)
    assert_close(*grads, **EXACT)
