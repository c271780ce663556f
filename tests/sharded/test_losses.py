import ast
import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from dpfast import sharded
from dpfast.links import Route
from tests import machine, vgpu
from tests.sharded.making import HOME, compare, randn, shard

REDUCTIONS = ["none", "sum", "mean"]


def labels(*shape, classes=5, ignored=None):
    result = torch.randint(classes, shape).to(HOME)
    if ignored is not None:
        result[3] = ignored  # all of the one-row shard
        result.view(-1)[0] = ignored
    return result


def positive(*shape, grad=False):
    return torch.rand(shape, dtype=torch.float64).to(HOME).requires_grad_(grad)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("pixels", [(), (3,), (2, 3)])
@pytest.mark.parametrize("weighted", [False, True])
def test_class_losses(reduction, pixels, weighted):
    x, options = randn(8, 5, *pixels), {"reduction": reduction, "weight": positive(5) if weighted else None}
    for smoothing, ignored in [(0.0, None), (0.0, -100), (0.2, -100), (0.2, 2)]:
        ignoring = options if ignored is None else options | {"ignore_index": ignored}
        y = labels(8, *pixels, ignored=ignored)
        assert compare(nn.CrossEntropyLoss(label_smoothing=smoothing, **ignoring), x, y) == []
        assert compare(nn.NLLLoss(**ignoring), x, y) == []
        assert (
            compare(nn.CrossEntropyLoss(label_smoothing=smoothing, **options), x, positive(*x.shape, grad=True)) == []
        )


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_cross_entropy_with_the_rows_on_a_later_axis(reduction):
    loss = nn.CrossEntropyLoss(positive(5), reduction=reduction, ignore_index=1)
    assert compare(lambda x, y: loss(x.transpose(1, 2), y), randn(3, 8, 5), labels(3, 8), dim=1) == []


def test_rows_on_the_class_axis_join():
    assert compare(F.cross_entropy, randn(3, 8), labels(3), dim=1) == [("cross_entropy", 3 * 8 * 8)]


def test_a_batch_with_every_label_ignored_gives_nan_and_no_gradient():
    assert compare(F.cross_entropy, randn(8, 5), torch.full((8,), -100, device=HOME)) == []


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    "loss",
    [
        nn.MSELoss,
        nn.L1Loss,
        lambda **options: nn.SmoothL1Loss(beta=0.2, **options),
        lambda **options: nn.HuberLoss(delta=0.3, **options),
        nn.BCELoss,
        lambda **options: nn.BCELoss(positive(8, 1), **options),
        lambda **options: nn.BCEWithLogitsLoss(positive(8, 3), pos_weight=positive(3), **options),
        nn.KLDivLoss,
        lambda **options: nn.KLDivLoss(log_target=True, **options),
    ],
)
@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
def test_elementwise_losses(loss, reduction):
    criterion, x, y = loss(reduction=reduction), positive(8, 3, grad=True), positive(8, 3, grad=True)
    assert compare(criterion, x, y) == []
    assert compare(criterion, x, y, sizes=(2, 2, 2, 2)) == []
    assert compare(lambda x, y: criterion(y, x), x, y) == []
    assert compare(lambda x, y: criterion(x, shard(y) if sharded.placement(x) else y), x, y) == []


@pytest.mark.parametrize("dim", [0, 1])
def test_kl_batchmean_divides_by_the_first_axis(dim):
    shape = (8, 3) if dim == 0 else (3, 8)
    assert compare(nn.KLDivLoss(reduction="batchmean"), randn(*shape), positive(*shape), dim=dim) == []


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.huber_loss])
def test_weights_by_element(loss, reduction):
    """Torch's l1_loss does not pass its weight on to subclasses."""
    fn = lambda x, y, weight: loss(x, y, weight=weight, reduction=reduction)  # noqa: E731
    assert compare(fn, randn(8, 3), randn(8, 3), positive(8, 3, grad=True)) == []


def test_a_target_that_broadcasts_gets_torchs_warning_and_value():
    with pytest.warns(UserWarning, match=r"target size \(torch.Size\(\[8\]\)\)"):
        compare(F.mse_loss, randn(8, 1), randn(8))


def test_a_wrong_target_gets_torchs_error():
    with pytest.raises(ValueError, match=r"batch_size \(8\).*batch_size \(7\)"):
        F.cross_entropy(shard(randn(8, 5)), labels(7))


def dice(x, y):
    probabilities, truth = x.softmax(1), F.one_hot(y, 5).permute(0, 3, 1, 2).to(x.dtype)
    overlap = (probabilities * truth).sum((0, 2, 3))
    return 1 - ((2 * overlap + 1) / (probabilities.sum((0, 2, 3)) + truth.sum((0, 2, 3)) + 1)).mean()


def focal(x, y):
    log_p = F.log_softmax(x, dim=1).gather(1, y.unsqueeze(1)).squeeze(1)
    return (-((1 - log_p.exp()) ** 2) * log_p).mean()


def masked(x, y):
    return F.cross_entropy(x.permute(0, 2, 3, 1)[y > 1], y[y > 1])


def distilled(x, y):
    return F.kl_div((x / 2).log_softmax(1), x.detach().flip(1).softmax(1), reduction="batchmean") + focal(x, y)


@pytest.mark.parametrize("loss", [dice, focal, masked, distilled])
def test_losses_written_from_plain_ops_stay(loss):
    assert compare(loss, randn(8, 5, 2, 3), labels(8, 2, 3)) == []


def contrastive(x):
    x = F.normalize(x)
    return F.cross_entropy(x @ x.T / 0.1, torch.arange(len(x), device=x.device))


def mmd(x):
    kernel = (-(torch.cdist(x, x) ** 2)).exp()
    return kernel[:4, :4].mean() + kernel[4:, 4:].mean() - 2 * kernel[:4, 4:].mean()


def pairwise(x):
    return (x[:, None] - x[None]).square().sum(-1).neg().exp().mean()


@pytest.mark.parametrize(("loss", "op"), [(contrastive, "matmul"), (mmd, "cdist"), (pairwise, "sub")])
def test_a_loss_over_the_whole_batch_joins_once(loss, op):
    x = randn(8, 5)
    assert compare(loss, x) == [(op, x.nbytes)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("loss", [F.cross_entropy, dice, focal, lambda x, y: F.mse_loss(x[:, 0], y.float())])
def test_autocast_picks_the_plain_dtypes(loss, dtype):
    x, y = randn(8, 5, 2, 3, dtype=dtype), labels(8, 2, 3)
    with torch.autocast(HOME.type, dtype):
        assert compare(loss, x, y, atol=2e-3, rtol=2e-2) == []  # one step of bfloat16 is 0.8%


def test_a_half_loss_does_not_overflow_in_a_shards_sum():
    x = torch.tensor([[0.0, 40.0]], dtype=torch.float16, device=HOME).repeat(8000, 1)
    rows = shard(x, (5000, 3000))
    assert F.cross_entropy(rows, torch.zeros(8000, dtype=torch.long, device=HOME)).item() == 40
    assert F.l1_loss(rows, torch.zeros_like(x)).item() == 20


@pytest.mark.cuda
def test_grad_scaler_skips_and_steps_as_on_a_plain_output():
    x, y, outcomes = randn(8, 4, dtype=torch.float32, grad=False), labels(8), []
    for prepare in (torch.clone, shard):
        torch.manual_seed(0)
        model, scaler = nn.Linear(4, 5).to(HOME), torch.amp.GradScaler(init_scale=2.0**22)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = F.cross_entropy(prepare(model(x)), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        outcomes.append((model.weight, scaler.get_scale()))
    assert 2.0**14 < outcomes[0][1] < 2.0**22
    torch.testing.assert_close(outcomes[1], outcomes[0])


@pytest.mark.virtual
@pytest.mark.parametrize("loss", [F.cross_entropy, focal, lambda x, y: x.mean(), lambda x, y: F.normalize(x).sum()])
def test_no_scores_cross_a_link_and_the_host_never_waits(loss):
    shards = [randn(2, 500, 4, device=device) for device in machine.lanes(4)]
    y = labels(8, 4)
    loss(sharded.wrap(shards, 0, HOME, Route()), y).backward()  # the first use of a link probes it
    with vgpu.trace() as trace:
        loss(sharded.wrap(shards, 0, HOME, Route()), y).backward()
    assert trace.total("bytes") < shards[0].nbytes / 20
    assert trace.total("host_syncs") == 0


def test_l1_loss_is_the_one_function_that_hides_a_tensor_from_subclasses():
    """A canary. When torch passes l1_loss's weight on, `_torch.l1_loss_weight` can go."""
    hidden = set()
    for function in ast.parse(inspect.getsource(F)).body:
        for node in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "handle_torch_function":
                passed = {getattr(value, "id", "") for value in (*node.args, *(k.value for k in node.keywords))}
                hidden |= {(function.name, a.arg) for a in function.args.args if a.arg not in passed}
    assert {(name, argument) for name, argument in hidden if not name.startswith("_")} <= {("l1_loss", "weight")}
