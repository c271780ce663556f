"""Libraries whose modules keep state or rely on hooks, with no option, and with one device as the oracle."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.oracle import EXACT, HOME, Function, assert_same_step, grads, linear, mlp, pair, randn, wrap
from tests.stateful import assert_same_training, state_of

QUANTIZATION = pytest.mark.filterwarnings("ignore:.*(deprecated|quant_min)")


def assert_spread(model):
    """Right must not mean one GPU."""
    assert [finding for finding in model.report().findings if "alone" in finding] == []


def twins(make):
    """For modules that cannot be copied: a wrapped one and a bare one, which start alike."""
    modules = []
    for _ in range(2):
        torch.manual_seed(0)
        modules.append(make().to(HOME))
    return wrap(modules[0]), modules[1]


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)


QUANTISERS = {
    "ema": ("VectorQuantize", {"codebook_size": 6, "decay": 0.8}),
    "cosine": ("VectorQuantize", {"codebook_size": 6, "use_cosine_sim": True, "heads": 2}),
    "k-means and dead codes": (
        "VectorQuantize",
        {"codebook_size": 6, "kmeans_init": True, "kmeans_iters": 2, "threshold_ema_dead_code": 2},
    ),
    "residual": ("ResidualVQ", {"codebook_size": 6, "num_quantizers": 2}),
    "lookup-free": ("LFQ", {"codebook_size": 8}),  # its entropy is that of the whole batch
    "finite scalar": ("FSQ", {"levels": [3, 3]}),
}


@pytest.mark.parametrize(("kind", "options"), QUANTISERS.values(), ids=QUANTISERS)
def test_a_quantiser(kind, options):
    quantiser = getattr(pytest.importorskip("vector_quantize_pytorch"), kind)

    def forward(self, x):
        return self.vq(self.encoder(x))

    model, bare = twins(lambda: Function(forward, encoder=nn.Linear(4, 4), vq=quantiser(dim=4, **options)))
    for rows in (16, 8, 4):
        x, outputs = randn(rows, 3, 4).float(), []
        for net in (model, bare):
            quantised, codes, *losses = seeded(net, x)
            losses = [loss.view(-1, options.get("num_quantizers", 1)).mean(0) for loss in losses]  # one for each lane
            (quantised.square().sum() + sum(loss.sum() for loss in losses)).backward()
            outputs.append((quantised, codes, losses))
        assert_close(*outputs)
        assert_close((model.module.state_dict(), grads(model)), (bare.state_dict(), grads(bare)), rtol=1e-4, atol=1e-5)
    assert_spread(model)


class MoCo(nn.Module):
    """Momentum contrast: a key encoder that trails the query encoder, and a queue of past keys."""

    def __init__(self):
        super().__init__()
        self.query = mlp()
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(randn(4, 16), dim=0))
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.long, device=HOME))

    @torch.no_grad()
    def follow(self):
        for query, key in zip(self.query.parameters(), self.key.parameters(), strict=True):
            key.data = key.data * 0.9 + query.data * 0.1

    @torch.no_grad()
    def enqueue(self, keys):
        start = int(self.pointer)
        self.queue[:, start : start + len(keys)] = keys.T
        self.pointer[0] = (start + len(keys)) % 16

    def forward(self, x):
        self.follow()
        queries, keys = F.normalize(self.query(x)), F.normalize(self.key(x.flip(1)))
        scores = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.clone()], 1)
        self.enqueue(keys)
        return scores


def test_a_moco_queue():
    model, bare = pair(MoCo())
    assert_same_training(model, bare, *[(8, 4)] * 3)
    assert_spread(model)


@pytest.mark.parametrize("kind", ["Accuracy", "AUROC"])  # one counts in tensors, the other keeps lists
@pytest.mark.parametrize("method", ["__call__", "update"])
def test_a_metric_in_forward(kind, method):
    metric = getattr(pytest.importorskip("torchmetrics"), kind)

    def forward(self, x, labels):
        scores = self.net(x).softmax(1)
        getattr(self.metric, method)(scores, labels)
        return scores

    model, bare = twins(lambda: Function(forward, net=linear(), metric=metric("multiclass", num_classes=4)))
    for rows in (16, 7, 9, 9):
        assert_same_step(model, bare, randn(rows, 4), torch.arange(rows, device=HOME) % 4)
        assert_close(model.metric.compute(), bare.metric.compute())
    assert model.metric.update_count == 4
    assert_spread(model)


@QUANTIZATION
def test_a_min_max_observer():
    model = wrap(nn.Sequential(pytest.importorskip("torch.ao.quantization").MinMaxObserver()).to(HOME))
    model(torch.arange(8.0, device=HOME))
    assert (model.module[0].min_val.item(), model.module[0].max_val.item()) == (0, 7)
    assert_spread(model)


@QUANTIZATION
@pytest.mark.parametrize("version", [0, 1], ids=["observer and fake quantiser", "fused"])
def test_quantisation_aware_training(version):
    quantization = pytest.importorskip("torch.ao.quantization")

    def make():
        net = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2))
        net.qconfig = quantization.get_default_qat_qconfig(version=version)
        return quantization.prepare_qat(net)

    model, bare = twins(make)
    for step in range(4):
        if step == 3:
            for net in (model, bare):
                net.apply(quantization.disable_observer)
        x = randn(7, 4).float()
        outputs = [net(x) for net in (model, bare)]
        sum(output.square().sum() for output in outputs).backward()
        assert_close(*outputs)
        assert_close(state_of(model.module), state_of(bare))
        assert_close(*([weight.grad for weight in net.parameters()] for net in (model, bare)))
    assert_spread(model)


IGNORE_CAPTUMS_ADVICE = pytest.mark.filterwarnings("ignore:(?s).*(required? gradients|Setting (for|back)ward)")


@IGNORE_CAPTUMS_ADVICE
@pytest.mark.parametrize(
    "method",
    [
        *("LayerActivation", "LayerGradientXActivation", "LayerGradCam", "LayerConductance"),
        *("LayerIntegratedGradients", "LayerDeepLift", "LayerFeatureAblation", "InternalInfluence"),
    ],
)
def test_captums_layer_methods(method):
    explainer = getattr(pytest.importorskip("captum.attr"), method)
    model, bare = pair(mlp())
    options = {} if method == "LayerActivation" else {"target": 1}
    options |= {"n_steps": 3} if method in ("LayerConductance", "LayerIntegratedGradients", "InternalInfluence") else {}
    for x in (randn(8, 4), randn(8, 4)):
        ours = explainer(model, model.module[0]).attribute(x, **options)
        assert_close(ours, explainer(bare, bare[0]).attribute(x, **options), **EXACT)
    assert_spread(model)


@IGNORE_CAPTUMS_ADVICE
@pytest.mark.parametrize("method", ["Saliency", "IntegratedGradients", "DeepLift", "GuidedBackprop", "LRP"])
def test_captums_input_methods(method):
    explainer = getattr(pytest.importorskip("captum.attr"), method)
    model, bare = pair(nn.Sequential(linear(), nn.ReLU(), linear()))
    for x in (randn(8, 4), randn(8, 4)):
        assert_close(*(explainer(net).attribute(x, target=1) for net in (model, bare)), **EXACT)
    assert_spread(model)


@pytest.mark.parametrize("kind", ["Leaky", "Synaptic", "RLeaky"])
@pytest.mark.parametrize("steps", ["in forward", "one a call"])
def test_spiking_neurons_that_keep_their_potential(kind, steps):
    snntorch = pytest.importorskip("snntorch")
    options = {"Synaptic": {"alpha": 0.5}, "RLeaky": {"all_to_all": False, "V": torch.full((4,), 0.5)}}.get(kind, {})

    def make():
        neurons = getattr(snntorch, kind)(beta=0.9, threshold=0.2, init_hidden=True, **copy.deepcopy(options))
        layers = linear(), neurons, Function(lambda _, spikes: spikes.double()), linear()
        return Function(unrolled if steps == "in forward" else step, net=nn.Sequential(*layers))

    def step(self, x):
        return self.net(x)

    def unrolled(self, x):
        self.net[1].reset_mem()
        return torch.stack([self.net(x) for _ in range(3)])

    model, bare = twins(lambda: make().double())
    for rows in (8, 8, 7):
        x, outputs = randn(rows, 4), []
        for net in (model, bare):
            net.net[1].reset_mem()
            outputs.append([net(x) for _ in range(1 if steps == "in forward" else 3)])
            sum(output.sin().sum() for output in outputs[-1]).backward()
        assert_close(*outputs, **EXACT)
        assert_close((grads(model), model.net[1].mem), (grads(bare), bare.net[1].mem), **EXACT)
    assert_spread(model)


@pytest.mark.parametrize("solver", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize("method", ["rk4", "dopri5"])  # the second picks its steps by the whole batch's error
def test_a_neural_ode(solver, method):
    solve = getattr(pytest.importorskip("torchdiffeq"), solver)

    def slope(self, time, y):
        self.evaluations += 1
        return self.net(y).tanh()

    def forward(self, x):
        return solve(self.field, x, x.new_tensor([0, 0.5, 1]), method=method, rtol=1e-2, atol=1e-2)

    model, bare = pair(Function(forward, field=Function(slope, net=linear(), evaluations=0)))
    for rows in (8, 7):
        assert_same_step(model, bare, randn(rows, 4))
        assert model.field.evaluations == bare.field.evaluations
    assert_spread(model)


@pytest.mark.filterwarnings("ignore:(Secure RNG|Full backward hook)")
@pytest.mark.parametrize(
    ("mode", "inside"), [("hooks", True), ("hooks", False), ("functorch", True), ("functorch", False), ("ew", True)]
)
def test_differential_privacy(mode, inside):
    opacus = pytest.importorskip("opacus")
    module, results = nn.Sequential(linear(), nn.LayerNorm(4).to(HOME).double(), linear()), []
    batches = [randn(rows, 4) for rows in (8, 8, 7)]
    for is_wrapped in (True, False):
        net = own = copy.deepcopy(module)
        net = wrap(net) if is_wrapped and not inside else net
        net = opacus.grad_sample.wrap_model(net, grad_sample_mode=mode)
        net = wrap(net) if is_wrapped and inside else net
        steps = torch.optim.SGD(own.parameters(), 0.5)
        optimizer = opacus.optimizers.DPOptimizer(steps, noise_multiplier=0, max_grad_norm=0.1, expected_batch_size=8)
        samples = []
        for x in batches:
            optimizer.zero_grad()
            net(x).square().mean().backward()
            samples.append([weight.grad_sample.clone() for weight in own.parameters()])
            optimizer.step()
        results.append((samples, own.state_dict()))
        if is_wrapped:
            assert_spread(net if inside else net._module)
    assert_close(*results, **EXACT)


def test_opacus_expanded_weights_refuse_any_data_parallel():
    model = pytest.importorskip("opacus").grad_sample.wrap_model(wrap(linear()), grad_sample_mode="ew")
    with pytest.raises(RuntimeError, match=r"opacus .* stateless API .* nn\.DataParallel"):
        model(randn(8, 4))


def test_transformers_installs_its_hooks_anew_in_each_call():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
    model, bare = pair(transformers.BertModel(config).to(HOME).eval(), 2)
    tokens = torch.randint(9, (4, 3), device=HOME)
    model(tokens)
    for net in (model, model, model.module, model):
        assert_close(*(own(tokens, output_hidden_states=True).hidden_states for own in (net, bare)))
    assert not any("take turns" in finding for finding in model.report().findings)


def test_torchinfo():
    torchinfo = pytest.importorskip("torchinfo")
    model, bare = pair(nn.Sequential(linear(), linear(4, 1)))
    ours, theirs = (torchinfo.summary(net, input_data=randn(8, 4), verbose=0) for net in (model, bare))
    assert (ours.total_params, ours.total_mult_adds) == (25, theirs.total_mult_adds)
