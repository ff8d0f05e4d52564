import copy
import itertools

import pytest
import torch
from torch import nn

from ddp_suite import models
from ddp_suite.backends.cpu_tuning import MatmulConv2d, use_matmul_convolutions
from ddp_suite.backends.runtime import Runtime


@pytest.mark.parametrize(("kernel", "stride", "bias"), list(itertools.product((1, 3), (1, 2), (True, False))))
def test_matrix_products_give_a_convolutions_outputs_and_gradients(kernel, stride, bias):
    torch.manual_seed(0)
    plain = nn.Conv2d(3, 5, kernel, stride, padding=kernel // 2, bias=bias).double()
    tuned = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    use_matmul_convolutions(tuned, True)
    assert type(tuned) is MatmulConv2d
    assert tuned.state_dict().keys() == plain.state_dict().keys()
    for shape in [(1, 1), (2, 2), (1, 2), (2, 1), (3, 3), (2, 5), (4, 4)]:
        images, results = torch.randn(4, 3, *shape, dtype=torch.double, requires_grad=True), []
        for layer in (plain, tuned):
            output = layer(images)
            results.append((output, *torch.autograd.grad(output.sin().sum(), [images, *layer.parameters()])))
        torch.testing.assert_close(*results)


@pytest.mark.parametrize(("kernel", "stride", "side"), list(itertools.product((1, 3), (1, 2), (1, 2, 4))))
def test_products_through_onednn_give_the_same_too(monkeypatch, kernel, stride, side):
    monkeypatch.setattr("ddp_suite.backends.cpu_tuning._MKL_IS_SLOW", True)
    torch.manual_seed(0)
    plain = nn.Conv2d(6, 5, kernel, stride, padding=kernel // 2)
    tuned = Runtime(channels_last=True, matmul_convolutions=True).place(copy.deepcopy(plain))
    images, results = torch.randn(32, 6, side, side, requires_grad=True), []
    for layer in (plain, tuned):
        output = layer(images)
        results.append((output, *torch.autograd.grad(output.sin().sum(), [images, *layer.parameters()])))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("shape", [(3, 3), (4, 4), (1, 3), (4, 2)])
def test_in_bf16_a_small_maps_weight_gradient_is_a_product_and_exact_on_small_integers(shape, layout):
    torch.manual_seed(0)
    plain = nn.Conv2d(3, 5, 3, padding=1)
    for parameter in plain.parameters():
        parameter.data = torch.randint_like(parameter, -1, 2)
    tuned = Runtime(channels_last=True, matmul_convolutions=True).place(copy.deepcopy(plain))
    images = torch.randint(-1, 2, (4, 3, *shape)).float().contiguous(memory_format=layout).requires_grad_()
    signs, results = torch.randint(-1, 2, (4, 5, *shape)), []
    for layer in (plain, tuned):
        with torch.autocast("cpu", enabled=layer is tuned):
            output = layer(images).float()
        with torch.profiler.profile() as profile:
            gradients = torch.autograd.grad((output * signs).sum(), [images, *layer.parameters()])
        results.append((output, *gradients))
    assert "aten::mm" in {event.key for event in profile.key_averages()}
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_whole_tuned_resnet_gives_the_plain_ones_outputs_and_gradients():
    torch.manual_seed(0)
    plain, images = (
        models.resnet(num_classes=10, zero_init_residual=False).double(),
        torch.randn(4, 3, 32, 32).double(),
    )
    runtime = Runtime(channels_last=True, matmul_convolutions=True)
    tuned, results = runtime.place(copy.deepcopy(plain)), []
    for model, logits in ((plain, plain(images)), (tuned, tuned(runtime.in_layout(images)))):
        results.append((logits, *torch.autograd.grad(logits.sin().sum(), list(model.parameters()))))
    assert sum(type(module) is MatmulConv2d for module in tuned.modules()) == 52
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [{"groups": 2}, {"dilation": 2}, {"padding_mode": "reflect"}, {"padding": 0}, {"kernel_size": 1}],
)
def test_other_convolutions_are_left_alone(options):
    layer = nn.Conv2d(4, 4, **{"kernel_size": 3, "padding": 1} | options)
    use_matmul_convolutions(layer, True)
    assert type(layer) is nn.Conv2d


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("stride", [1, 2])
def test_without_gradients_a_layer_is_still_one_product(stride, layout):
    layer = Runtime(channels_last=True, matmul_convolutions=True).place(
        nn.Conv2d(4, 8, 1, stride, bias=False)
    )
    images = torch.randn(3, 4, 6, 6).bfloat16().contiguous(memory_format=layout)
    with torch.no_grad(), torch.autocast("cpu"), torch.profiler.profile() as profile:
        layer.requires_grad_(False)(images)
    assert {event.key for event in profile.key_averages()} & {"aten::mm", "aten::bmm"} == {"aten::mm"}
