"""The strategy and Fabric's "dp" on four lanes, against one device."""

import copy
import subprocess
import sys

import lightning
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import dpfast
from dpfast.integrations import LightningStrategy
from tests import machine, vgpu
from tests.integrations import models

LANES = machine.lanes(4)
ACCELERATOR = LANES[0].type
pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
SEEN = []


class Net(nn.Sequential):
    def __init__(self, *middle, classes=3):
        super().__init__(nn.Linear(4, 5), *middle, nn.Tanh(), nn.Linear(5, classes))


class Telling(Net):
    """Asking for its lane keeps it on replicas, with no proof."""

    def forward(self, x):
        y, lane = super().forward(x), dpfast.current_lane()
        SEEN.append((lane and lane.index, y.dtype))
        return y


class Classifier(lightning.LightningModule):
    def __init__(self, *middle, classes=3, net=Net):
        super().__init__()
        self.net, self.precision = net(*middle, classes=classes), torchmetrics.Precision("multiclass", num_classes=3)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        loss = F.cross_entropy(self(batch[0]), batch[1], ignore_index=2)
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        logits = self.net(batch[0])
        self.precision.update(logits, batch[1])
        self.log_dict({"precision": self.precision, "spread": logits.std()})

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5, momentum=0.9)


class Logging(Classifier):
    def forward(self, x):
        y = self.net(x)
        self.log_dict({"mean": y.mean(), "least": y.min()})
        self.log("rows", float(len(x)), reduce_fx="sum", on_epoch=True)
        return y


class LoggingByLane(Classifier):
    def forward(self, x):
        dpfast.current_lane()
        self.log("mean", x.mean())
        self.log("top", x.max(), reduce_fx="max")
        return self.net(x)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Head(nn.Linear):
    def __init__(self, criterion):
        super().__init__(3, 3)
        self.criterion = criterion

    def forward(self, x, labels):
        return self.criterion(super().forward(x), labels)


class WithHead(Classifier):
    """Its second network returns a tuple of losses."""

    def __init__(self, criterion):
        super().__init__()
        self.head = Head(criterion)

    def training_step(self, batch):
        losses = self.head(self.net(batch[0]), labels=batch[1])
        self.log_dict({f"loss {at}": loss.sum() for at, loss in enumerate(losses)})
        return sum(loss.square().sum() for loss in losses) / 10


class Adversaries(Classifier):
    def __init__(self, *middle):
        super().__init__(*middle)
        self.automatic_optimization, self.critics = False, nn.ModuleList([nn.Linear(3, 1)])

    def training_step(self, batch):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(sign * self.critics[0](self.net(batch[0])).var())
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.5) for part in (self.net, self.critics)]


class Recomputing(Classifier):
    def training_step(self, batch):
        return F.cross_entropy(checkpoint(self.net, batch[0], use_reentrant=False), batch[1])


class TimeMajor(Classifier):
    """The second submodule is called with its rows on another axis, and the third with none."""

    def __init__(self):
        super().__init__()
        self.mixer, self.table = nn.MultiheadAttention(3, 1), nn.Linear(2, 1)

    def training_step(self, batch):
        steps = torch.stack([self.net(batch[0] * scale) for scale in range(5)])
        return self.mixer(steps, steps, steps)[0].square().mean() + self.table(steps.new_ones(2)).sum()


class Recurrent(Classifier):
    def __init__(self):
        super().__init__(net=lambda classes: nn.GRU(2, classes, batch_first=True))

    def training_step(self, batch):
        steps = batch[0].view(-1, 2, 2)
        return F.cross_entropy(self.net(steps, self.net(steps)[1])[1][0], batch[1])


class Language(Classifier):
    def __init__(self):
        super().__init__()
        self.model = models.gpt2()

    def training_step(self, batch):
        ids = (batch[0].abs() * 5).long()
        return self.model(input_ids=ids, labels=ids.masked_fill(batch[0] < 0, -100)).loss / 10


@pytest.fixture
def data():
    return DataLoader(TensorDataset(torch.randn(19, 4), torch.randint(3, (19,))), batch_size=12)


def trainer_on(lanes, options=None, **settings):
    if lanes:
        settings["strategy"] = LightningStrategy(device_ids=lanes, **options or {})
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    SEEN.clear()
    return lightning.Trainer(accelerator=ACCELERATOR, **{"devices": 1, "max_epochs": 2} | quiet | settings)


def run_once(trainer):
    reports = trainer.strategy.report()
    assert [finding for report in reports.values() for finding in report.findings if "alone" in finding] == []
    return {name for name, report in reports.items() if report.ran_once}


def compare(one, data, options=None, **settings):
    many = copy.deepcopy(one)
    (alone := trainer_on(None, **settings)).fit(one, data)
    (trainer := trainer_on(LANES, options, **settings)).fit(many, data)
    assert_close((many.state_dict(), trainer.callback_metrics), (one.state_dict(), alone.callback_metrics))
    assert all(all(report.rows) for report in trainer.strategy.report().values())
    return trainer


@pytest.mark.parametrize("options", [{}, {"outputs": "sharded", "balance": [3, 1, 2, 1]}], ids=["default", "sharded"])
def test_fit_validate_test_and_predict(data, options):
    model, results = Classifier(), []
    for lanes in (None, LANES):
        own, trainer = copy.deepcopy(model), trainer_on(lanes, options, gradient_clip_val=0.3)
        trainer.fit(own, data, data)
        results.append([dict(trainer.callback_metrics), own.state_dict()])
        results[-1] += [run(own, data) for run in (trainer.validate, trainer.test, trainer.predict)]
    assert_close(results[1], results[0])
    assert {"loss_epoch", "precision"} <= results[1][0].keys()
    assert all(trainer.strategy.report()["forward"].rows)
    assert run_once(trainer) == set()


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (Adversaries, {}),
        (Recomputing, {"accumulate_grad_batches": 2}),
        (TimeMajor, {}),
        (Recurrent, {}),
        (Language, {}),
        (lambda: Classifier(nn.BatchNorm1d(5)), {"sync_batchnorm": True}),
    ],
    ids=["manual optimization", "checkpoint", "other axes", "rnn", "a model's own loss", "batchnorm"],
)
def test_other_kinds_of_step(data, make, settings):
    assert run_once(compare(make(), data, **settings)) == set()


def sums_and_means(y, labels):
    loss = F.cross_entropy(y, labels, ignore_index=2)
    return loss, loss.detach(), y.square().mean(), y.sum() / 9, y.sum(0) / 9, (labels == 1).sum() / 9


LOSSES = {
    "sums and means": (sums_and_means, set()),
    "contrastive": (lambda y, _: [F.cross_entropy(y @ y.T, torch.arange(len(y), device=y.device))], {"head"}),
    "extreme": (lambda y, _: [y.max()], {"head"}),
    "stacked means": (lambda y, _: [torch.stack([y.mean(), y.square().mean()])], {"head"}),
    "soft targets": (lambda y, _: [F.cross_entropy(y, y.detach().flip(1).softmax(1))], set()),
}


@pytest.mark.parametrize(("criterion", "names"), LOSSES.values(), ids=LOSSES)
def test_a_submodules_losses_are_one_devices(data, criterion, names):
    assert run_once(compare(WithHead(criterion), data)) == names


def test_scalars_keeps_its_meaning(data):
    class Own(WithHead):
        def training_step(self, batch):
            return self.head(self.net(batch[0]), batch[1])

    model = Own(lambda y, _: dpfast.current_lane() and y.square().sum() / 50)
    bare = copy.deepcopy(model)
    bare.head.criterion = lambda y, _: y.square().sum() / 50
    trainer_on(None).fit(bare, data)
    trainer_on(LANES, {"scalars": "sum"}).fit(model, data)
    assert_close(model.state_dict(), bare.state_dict())


def test_a_submodule_that_mixes_rows(data):
    assert run_once(compare(Classifier(Centred()), data)) == {"forward"}


@pytest.mark.parametrize(("make", "names"), [(Logging, {"forward"}), (LoggingByLane, set())])
def test_logging_in_forward(data, make, names):
    trainer = compare(make(), data)
    assert "mean" in trainer.callback_metrics
    assert run_once(trainer) == names


@pytest.mark.parametrize("whole_batch", [True, "net", "net.1", nn.BatchNorm1d])
def test_whole_batch(data, whole_batch):
    model = (Adversaries if whole_batch == "net" else Classifier)(nn.BatchNorm1d(5))
    assert run_once(compare(model, data, {"whole_batch": whole_batch}, max_epochs=1))


def test_in_dims_names_an_argument_that_is_passed_by_position(data):
    class Shifted(nn.Linear):
        def forward(self, x, table):
            return super().forward(x) + table.sum(0)

    class Own(Classifier):
        def training_step(self, batch):
            return self.net(batch[0], batch[0].flip(0)).square().mean()

    model = Own(net=lambda classes: Shifted(4, 4))
    assert run_once(compare(model, data, {"in_dims": {"table": None}})) == set()


@pytest.mark.parametrize("precision", ["bf16-mixed", pytest.param("16-mixed", marks=pytest.mark.cuda)])
def test_mixed_precision(data, precision):
    many, dtype = copy.deepcopy(one := Classifier(net=Telling)), torch.bfloat16 if "bf" in precision else torch.float16
    trainer_on(None, precision=precision, max_epochs=1).fit(one, data)
    trainer_on(LANES, precision=precision, max_epochs=1).fit(many, data)
    assert set(SEEN) == {(lane, dtype) for lane in range(4)}
    assert_close(many.state_dict(), one.state_dict(), rtol=0, atol=torch.finfo(dtype).eps)  # each lane rounds its sum


def test_checkpoint_loads_bare_and_resumes(data, tmp_path):
    many = copy.deepcopy(one := Classifier())
    trainer_on(None).fit(one, data)
    (trainer := trainer_on(LANES, max_epochs=1)).fit(many, data)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert vars(many).keys() == vars(one).keys()
    assert_close(Classifier.load_from_checkpoint(path, "cpu").state_dict(), many.state_dict())
    trainer_on(LANES).fit(resumed := Classifier(), data, ckpt_path=path)
    assert_close(resumed.state_dict(), one.state_dict())


@pytest.mark.virtual
def test_lanes_are_the_trainers_devices_and_large_outputs_stay_there():
    data = DataLoader(TensorDataset(torch.randn(96, 4), torch.randint(3, (96,))), batch_size=96)
    model = Classifier(classes=12_000)
    trainer_on(None, strategy=LightningStrategy(), devices=[2, 3, 5]).fit(model, data)  # probes the links
    with vgpu.trace() as trace:
        trainer_on(None, strategy=LightningStrategy(), devices=[2, 3, 5], max_epochs=1).fit(model, data)
    assert [device for device in range(8) if trace.counters.get(f"kernels {device}")] == [2, 3, 5]
    assert sum(trace.counters.get(f"bytes {lane}>2", 0) for lane in (3, 5)) < 32 * 12_000 * 4  # one lane's logits


def test_step_that_splits_nothing_is_told(data):
    class Deep(Classifier):
        def training_step(self, batch):
            return self.net[0](batch[0]).sum()

    with pytest.warns(dpfast.DpfastWarning, match="training_step ran on one device"):
        trainer_on(LANES).fit(Deep(), data)


def test_bad_option_is_refused_at_once():
    with pytest.raises(ValueError, match="balance is 'best'"):
        LightningStrategy(balance="best")


@pytest.mark.long
def test_the_older_package_name():
    code = "import pytorch_lightning as pl, dpfast; pl.Trainer(strategy=dpfast.integrations.LightningStrategy())"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("precision", "outputs"), [("32-true", "gathered"), ("32-true", "sharded"), ("64-true", "sharded")]
)
def test_fabric_under_a_patch(data, tmp_path, precision, outputs):
    model, results = Telling(), []
    for settings in ({"devices": 1}, {"devices": min(4, torch.cuda.device_count()) or 4, "strategy": "dp"}):
        with dpfast.patch(outputs=outputs):
            fabric = lightning.Fabric(accelerator=ACCELERATOR, precision=precision, **settings)
            own = copy.deepcopy(model)
            own, optimizer = fabric.setup(own, torch.optim.SGD(own.parameters(), 0.5))
            for x, y in fabric.setup_dataloaders(data):
                optimizer.zero_grad()
                fabric.backward(F.cross_entropy(own(x), y.to(fabric.device)))
                optimizer.step()
            fabric.save(tmp_path / "model.pt", {"model": own})
        results.append(torch.load(tmp_path / "model.pt"))
    assert_close(results[1], results[0])
    assert SEEN[-1][0] is not None
