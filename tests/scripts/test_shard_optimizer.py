"""`shard_optimizer=True`, against the same program without it."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn, optim

import dpfast
from tests import machine, vgpu

LANES = machine.lanes(2)


def build(cls, width=24, **defaults):
    torch.manual_seed(0)
    model = nn.DataParallel(nn.Sequential(nn.Linear(width, width), nn.Linear(width, width + 9)).to(LANES[0]), LANES)
    optimizer = cls([{"params": layer.parameters()} for layer in model.module], lr=0.01, **defaults)
    return model, optimizer


def backward(model, scale=lambda loss: loss):
    model.zero_grad()
    loss = model(torch.randn(4, model.module[0].in_features)).square().mean()
    scale(loss).backward()
    return loss


def is_spread(optimizer):
    return "spread over" in repr(optimizer.state)


def story(cls, defaults):
    """Schedulers, hooks, closures, a checkpoint, a pickle, and a write to the state."""
    model, optimizer = build(cls, **defaults)
    scheduler, heard = optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []
    for register in ("step_post", "state_dict_pre", "load_state_dict_post"):
        getattr(optimizer, f"register_{register}_hook")(lambda own, *_: heard.append(len(own.state)))
    for step in range(5):
        heard.append(optimizer.step(lambda: backward(model)).item())
        scheduler.step()
        if step == 0:
            saved = copy.deepcopy(optimizer.state_dict())
        elif step == 1:
            pickled = pickle.dumps(optimizer)
            assert b"dpfast" not in pickled
        elif step == 2:
            optimizer.load_state_dict(saved)
        elif step == 3:
            for value in optimizer.state[model.module[0].bias].values():
                value.mul_(2)
    states = optimizer.state_dict()["state"], pickle.loads(pickled).state_dict()["state"]
    return optimizer, (list(model.parameters()), states, heard, optimizer.param_groups[1]["lr"])


@pytest.mark.parametrize(
    ("cls", "defaults"), [(optim.AdamW, {}), (optim.SGD, {"momentum": 0.9}), (optim.Adagrad, {"lr_decay": 0.1})]
)
def test_optimizer_keeps_its_class_its_numbers_and_its_checkpoints(cls, defaults):
    with dpfast.patch():
        _, wanted = story(cls, defaults)
    with dpfast.patch(shard_optimizer=True):
        optimizer, got = story(cls, defaults)
    assert (type(optimizer), is_spread(optimizer)) == (cls, True)
    torch.testing.assert_close(got, wanted, check_device=False)


def test_save_in_the_middle_of_a_step_has_the_state():
    saved = []

    class Handler(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.narrow and not saved:
                saved.append(optimizer.state_dict()["state"])
            return function(*args, **(kwargs or {}))

    with dpfast.patch(shard_optimizer=True):
        model, optimizer = build(optim.Adam)
        optimizer.step(lambda: backward(model))
        wanted = optimizer.state_dict()["state"]
        with Handler():
            optimizer.step()
        assert [state["step"] for state in optimizer.state_dict()["state"].values()] == [2] * 4
    torch.testing.assert_close(saved, [wanted])


def test_sharded_optimizer_of_the_programs_own_is_left_alone():
    results = []
    for option in (False, True):
        with dpfast.patch(shard_optimizer=option):
            model, _ = build(optim.Adam)
            optimizer = dpfast.ShardedOptimizer(model.parameters(), optim.Adam, devices=LANES)
            held = optimizer.state[model.module[0].bias]  # so this one is stepped whole
            optimizer.step(lambda model=model: backward(model))
        results.append([*model.parameters(), held["exp_avg"]])
    torch.testing.assert_close(*results)


@pytest.mark.cuda
def test_fused_optimizer_under_a_grad_scaler_unscales_and_skips():
    results = []
    for option in (False, True):
        with dpfast.patch(shard_optimizer=option):
            (model, optimizer), scaler = build(optim.SGD, fused=True, momentum=0.9), torch.amp.GradScaler()
            for step in range(3):
                backward(model, scaler.scale)
                model.module[0].bias.grad[0] += float("inf") if step == 1 else 0
                scaler.step(optimizer)
                scaler.update()
        assert is_spread(optimizer) == option
        results.append(list(model.parameters()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda model: optim.Adafactor(model.parameters()), "Adafactor as it is: only torch's own classes"),
        (lambda model: optim.SGD([torch.ones(1, requires_grad=True)]), "in no wrapper"),
        (lambda model: optim.Adam(model.parameters(), capturable=True), "capturable"),
        (lambda model: optim.SGD(model.parameters(), differentiable=True), "differentiable is True"),
    ],
)
def test_optimizer_that_cannot_be_spread_is_left_with_the_reason(make, reason):
    with dpfast.patch(shard_optimizer=True):
        optimizer = make(model := build(optim.SGD)[0])
        with pytest.warns(dpfast.DpfastWarning, match=reason):
            optimizer.step()
        optimizer.step()
    assert not is_spread(optimizer)
    assert all(param.grad is None for param in model.parameters())


def test_optimizer_goes_on_after_the_patch_and_is_freed():
    step, results = optim.Optimizer.state_dict, []
    for option in (False, True):
        with dpfast.patch(by_class={"Sequential": {"shard_optimizer": option}}):
            model, optimizer = build(optim.Adam)
            optimizer.step(lambda model=model: backward(model))
            spare = optim.Adam(model.parameters())
            spare.step()
            spare = weakref.ref(spare)
            gc.collect()
            assert (is_spread(optimizer), spare()) == (option, None)
        optimizer.step(lambda model=model: backward(model))
        results.append(list(model.parameters()))
    torch.testing.assert_close(*results)
    assert optim.Optimizer.state_dict is step


@pytest.mark.long
@pytest.mark.virtual
def test_script_that_fills_gpu_0_with_adam_trains_and_resumes(command, script):
    path = script("""
        import torch
        torch.manual_seed(0)
        net = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(12)])
        model, x = torch.nn.DataParallel(net.cuda(), [0, 1, 2, 3]), torch.randn(16, 1024).cuda()
        for step in range(3):
            if step != 1:
                saved = optimizer.state_dict() if step else None
                optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
                if saved:
                    optimizer.load_state_dict(saved)
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            print(loss.item())
        print(model(x).square().mean().item())
    """)

    def losses(*options):
        gc.collect()
        torch.cuda.empty_cache()
        return [float(word) for word in command("run", *options, path).out.split()]

    wanted = losses()
    gc.collect()
    torch.cuda.empty_cache()
    vgpu.set_memory([torch.cuda.memory_reserved(device) + 200 * vgpu.MIB for device in range(4)])
    assert losses("--option", "shard_optimizer=True") == pytest.approx(wanted, rel=1e-5)
    with pytest.raises(torch.OutOfMemoryError):
        losses()
