import copy
import runpy
import subprocess
import sys
import warnings

import pytest
import torch
import torchvision
from torch import nn

from fedkeel.nn import HybridBatchNorm, calibrate, convert
from tests.support.paths import ROOT

SHAPES = [(4, 3), (1, 3), (4, 3, 5), (4, 3, 2, 5), (1, 3, 2, 5), (1, 3, 1, 1), (2, 3, 2, 3, 4)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scramble(module):
    """Move every tensor away from its first value."""
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(
                torch.rand_like(tensor) + 0.3 if "var" in name else torch.randn_like(tensor)
            )
    return module


def by_channel(x):
    return x.transpose(0, 1).flatten(1)


@pytest.mark.parametrize("shape", SHAPES)
def test_output_and_every_gradient_follow_the_formula(shape):
    layer = scramble(HybridBatchNorm(3, dtype=torch.float64))
    before = copy.deepcopy(layer.state_dict())
    inputs = (2 * torch.randn(shape, dtype=torch.float64) + 1).requires_grad_()
    upstream = torch.randn(shape, dtype=torch.float64)
    output = layer(inputs)
    output.backward(upstream)

    x, g = by_channel(inputs.detach()), by_channel(upstream)
    weight, bias, alpha, g_mean, g_var = (
        before[name][:, None] for name in ("weight", "bias", "alpha", "global_mean", "global_var")
    )
    n = x.shape[1]
    m_b = x.mean(1, keepdim=True)
    v_b = ((x - m_b) ** 2).mean(1, keepdim=True)
    a = 1 - torch.sigmoid(alpha)
    m, v = a * m_b + (1 - a) * g_mean, a * v_b + (1 - a) * g_var
    r = 1 / torch.sqrt(v + 1e-5)
    d_bias, d_weight = g.sum(1, keepdim=True), (g * (x - m) * r).sum(1, keepdim=True)
    dm, dv = -weight * r * d_bias, -weight * r**2 * d_weight / 2

    close = torch.testing.assert_close
    close(by_channel(output), weight * (x - m) * r + bias)
    close(layer.bias.grad[:, None], d_bias)
    close(layer.weight.grad[:, None], d_weight)
    close(by_channel(inputs.grad), weight * r * g + a * dm / n + 2 * a * dv * (x - m_b) / n)
    close(layer.alpha.grad[:, None], -a * (1 - a) * (dm * (m_b - g_mean) + dv * (v_b - g_var)))
    close(layer.state_dict(), before, rtol=0, atol=0)


def test_first_values():
    state = {name: value.tolist() for name, value in HybridBatchNorm(1).state_dict().items()}
    ones, zeros = (
        ("weight", "global_var", "running_var"),
        ("bias", "alpha", "global_mean", "running_mean"),
    )
    assert state == {name: [1] for name in ones} | {name: [0] for name in zeros}


@pytest.mark.parametrize("shape", SHAPES)
def test_eval_is_batch_norm_with_the_serving_statistics(shape):
    layer, x = scramble(HybridBatchNorm(3)).eval(), torch.randn(shape)
    scale = layer.weight / torch.sqrt(layer.running_var + 1e-5)
    expected = (by_channel(x) - layer.running_mean[:, None]) * scale[:, None] + layer.bias[:, None]
    torch.testing.assert_close(by_channel(layer(x)), expected)


def test_half_precision_inputs_do_not_overflow():
    layer, x = HybridBatchNorm(3), 1000 * torch.randn(4, 3, 8, 8)
    output = layer(x.half())
    assert output.dtype == torch.half
    torch.testing.assert_close(output.float(), layer(x), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("shape", [(3,), (4, 1, 5), (1, 3, 1, 1, 1, 1)])
def test_a_wrong_shape_is_named(shape):
    with pytest.raises(ValueError, match=r"expected an input of shape \(batch, 3"):
        HybridBatchNorm(3)(torch.zeros(shape))


def test_evaluating_before_calibration_warns():
    layer, x = HybridBatchNorm(3), torch.randn(4, 3)
    with warnings.catch_warnings(action="error"):
        layer.eval()(x)
    layer.train()(x)
    with pytest.warns(UserWarning, match="calibrate"):
        layer.eval()(x)
    calibrate(layer, [x])
    with warnings.catch_warnings(action="error"):
        layer(x)


def test_calibration_mixes_the_moments_of_all_batches_with_the_training_statistics():
    layer = scramble(HybridBatchNorm(3))
    model = nn.Sequential(nn.Dropout(0.5), layer)
    layer.eval()
    batches = [torch.randn(size, 3, 4) + 3 * size for size in (1, 5, 2)]
    before = copy.deepcopy(layer.state_dict())
    calibrate(model, ((batch, "labels") for batch in batches))

    x, a = by_channel(torch.cat(batches)), 1 - torch.sigmoid(before["alpha"])
    before["running_mean"] = a * x.mean(1) + (1 - a) * before["global_mean"]
    before["running_var"] = a * x.var(1) + (1 - a) * before["global_var"]
    torch.testing.assert_close(layer.state_dict(), before)
    assert [module.training for module in model.modules()] == [True, True, False]
    assert not layer._forward_pre_hooks


def test_deeper_layers_are_measured_behind_hybrid_normalisation():
    model, x = scramble(nn.Sequential(HybridBatchNorm(3), HybridBatchNorm(3))), torch.randn(8, 3)
    inner, a = model[0](x).detach(), 1 - torch.sigmoid(model[1].alpha.detach())
    calibrate(model.eval(), [x])
    expected = a * inner.mean(0) + (1 - a) * model[1].global_mean
    torch.testing.assert_close(model[1].running_mean, expected)


def test_calibration_needs_layers_and_data():
    with pytest.raises(ValueError, match="convert"):
        calibrate(nn.BatchNorm1d(3), [torch.zeros(2, 3)])
    with pytest.raises(ValueError, match="at least one batch"):
        calibrate(HybridBatchNorm(3), [])


def test_a_converted_resnet_predicts_what_it_did():
    model = torchvision.models.resnet18(num_classes=3)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            scramble(module).eps = 0.01
    x = torch.randn(2, 3, 32, 32)
    expected = model.eval()(x)
    assert convert(model) is model
    layers = [module for module in model.modules() if isinstance(module, HybridBatchNorm)]
    assert len(layers) == 20
    assert all(torch.equal(layer.global_var, layer.running_var) for layer in layers)
    assert all(torch.equal(layer.global_mean, layer.running_mean) for layer in layers)
    assert torch.equal(model(x), expected)


def test_convert_keeps_sharing_freezing_and_missing_affine_parts():
    shared, frozen = nn.BatchNorm1d(3), nn.SyncBatchNorm(3).requires_grad_(False)
    model = convert(nn.Sequential(shared, shared, frozen, nn.BatchNorm1d(3, affine=False)))
    assert model[0] is model[1]
    assert not model[2].weight.requires_grad
    assert model[3].weight is None
    assert model(torch.randn(1, 3)).shape == (1, 3)
    assert isinstance(convert(nn.BatchNorm3d(3)), HybridBatchNorm)


class WithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize("odd", [WithActivation(3), nn.BatchNorm2d(3, track_running_stats=False)])
def test_a_layer_that_cannot_be_converted_is_named_and_nothing_changes(odd):
    model = nn.ModuleDict({"plain": nn.BatchNorm2d(3), "odd": odd})
    with pytest.raises(ValueError, match="cannot convert layer 'odd'"):
        convert(model)
    assert type(model["plain"]) is nn.BatchNorm2d


def test_importing_fedkeel_reaches_the_layer_and_loads_torch_only_then():
    script = "import sys, fedkeel; assert 'torch' not in sys.modules; print(fedkeel.nn.__all__)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "['HybridBatchNorm', 'calibrate', 'convert']\n"


@pytest.mark.long
def test_the_example_learns_in_a_plain_loop(capsys):
    with warnings.catch_warnings(action="error"):
        runpy.run_path(str(ROOT / "examples" / "plain_loop.py"))
    assert float(capsys.readouterr().out.split()[-1]) > 0.9
