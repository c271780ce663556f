"""Other libraries' losses on a sharded output give one device's values and gradients, and join nothing."""

import pytest
import torch
from torch.nn import functional as F

from tests.sharded.making import HOME, compare, randn


@pytest.mark.parametrize("options", [{}, {"data_range": (-1.0, 1.0), "return_full_image": True}])
def test_ssim(options):
    image = pytest.importorskip("torchmetrics.functional.image")

    def loss(x, y):
        result = image.structural_similarity_index_measure(x, y, **options)
        return result[1] if options else result

    assert compare(loss, randn(8, 2, 12, 12), randn(8, 2, 12, 12, grad=False) / 2) == []


@pytest.mark.parametrize("mode", ["multiclass", "multilabel"])
@pytest.mark.parametrize("ignored", [None, 1])
def test_dice(mode, ignored):
    losses = pytest.importorskip("segmentation_models_pytorch.losses")
    truth = torch.randint(3, (8, 4, 4), device=HOME)
    truth = truth if mode == "multiclass" else F.one_hot(truth, 3).movedim(-1, 1)
    assert compare(losses.DiceLoss(mode, ignore_index=ignored), randn(8, 3, 4, 4), truth) == []


@pytest.mark.parametrize("network", ["vgg", "resnet"])
def test_a_perceptual_loss(network):
    models = pytest.importorskip("torchvision.models")
    if network == "vgg":
        features = models.vgg.make_layers([4, 4, "M", 8])
    else:
        features = torch.nn.Sequential(*(models.resnet.BasicBlock(3, 3) for _ in range(2)))
    features = features.double().eval().requires_grad_(False).to(HOME)

    def loss(x, y):
        made, true = (features(images).flatten(2) for images in (x, y))
        return F.l1_loss(made, true) + F.mse_loss(made @ made.mT, true @ true.mT)

    assert compare(loss, randn(8, 3, 6, 6), randn(8, 3, 6, 6, grad=False)) == []


def test_a_spectral_loss():
    window, filters = torch.hann_window(16, dtype=torch.float64, device=HOME), randn(4, 9, grad=False).abs()

    def loss(x, y):
        spectra = (torch.stft(waves, 16, window=window, return_complex=True) for waves in (x, y))
        made, true = (torch.view_as_real(spectrum).square().sum(-1).add(1e-6).sqrt() for spectrum in spectra)
        return torch.norm(true - made) / torch.norm(true) + F.l1_loss((filters @ made).log(), (filters @ true).log())

    assert compare(loss, randn(8, 40), randn(8, 40, grad=False)) == []
