"""convert() against torchao, and with the rest of torch."""

import copy
import pickle

import pytest
import torch
from oracles import assert_same_bits
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from transformers.pytorch_utils import Conv1D

from shoal import float8

every_recipe = pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def converted(model, recipe):
    model = copy.deepcopy(model)
    float8.convert(model, recipe)
    return model


def results(model, input, call=None):
    """The output and all gradients."""
    input = input.clone().requires_grad_()
    output = (call or model)(input)
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    model.zero_grad()
    output.backward(gradient.to(output.dtype))
    return [output.detach(), input.grad, *(p.grad for p in model.parameters())]


def network():
    return nn.Sequential(nn.Linear(7, 33), nn.GELU(), nn.Linear(33, 5, bias=False))


class Products(TorchDispatchMode):
    """Records the operands of each matrix product, whose scales torchao has undone by then."""

    def __init__(self):
        super().__init__()
        self.operands = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.mm.default:
            self.operands += [
                a._data.float() / a._scale if hasattr(a, "_scale") else a.float() for a in args
            ]
        return function(*args, **(kwargs or {}))


@every_recipe
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tokens", [(1,), (3, 11), ()], ids=str)
def test_operands_and_results_are_torchaos(recipe, dtype, tokens):
    layer = nn.Linear(37, 50, dtype=dtype)
    input = (torch.randn(*tokens, 37) * torch.rand(*tokens, 1)).to(dtype)
    config = Float8LinearConfig.from_recipe_name(recipe)
    object.__setattr__(config, "emulate", True)
    peer = convert_to_float8_training(copy.deepcopy(layer), config=config)

    with Products() as theirs:
        expected = results(peer, input)
    with Products() as ours:
        actual = results(converted(layer, recipe), input)
    assert len(ours.operands) == 6
    for operand, reference in zip(ours.operands, theirs.operands, strict=True):
        assert_same_bits(operand, reference)
    torch.testing.assert_close(actual, expected)


@every_recipe
def test_conv1d_is_a_transposed_linear(recipe):
    layer, conv = nn.Linear(20, 31), Conv1D(31, 20)
    conv.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    input = torch.randn(2, 5, 20)
    expected = results(converted(layer, recipe), input)
    expected[2] = expected[2].T
    torch.testing.assert_close(results(converted(conv, recipe), input), expected)
    assert not torch.allclose(conv(input), expected[0])


def test_the_report_accounts_for_every_layer_and_the_model_is_otherwise_the_same():
    class Own(nn.Linear):
        def forward(self, input):
            return super().forward(input) * 2

    layers = {
        "plain": nn.Linear(4, 4),
        "tied": nn.Linear(4, 4),
        "conv": Conv1D(4, 4),
        "head": nn.Linear(4, 4),
        "own": Own(4, 4),
        "wide": nn.Linear(4, 4).double(),
        "normed": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        "attention": nn.MultiheadAttention(4, 1),
    }
    model = nn.ModuleDict(layers)
    model.tied.weight = model.plain.weight
    before = model.state_dict(keep_vars=True)
    report = float8.convert(model, "rowwise", filter=lambda _, name: name != "head")

    assert (report.converted, report.arithmetic) == (("plain", "tied", "conv"), "emulated")
    assert list(report.skipped) == ["head", "own", "wide", "normed", "attention.out_proj"]
    assert "3 of 8 linear layers; the arithmetic is emulated" in str(report)
    assert "wide: its weight is torch.float64" in str(report)
    after = model.state_dict(keep_vars=True)
    assert [(k, id(v)) for k, v in after.items()] == [(k, id(v)) for k, v in before.items()]
    assert all(model[name] is layer for name, layer in layers.items())
    with pytest.raises(ValueError, match="not one of tensorwise, rowwise, rowwise_with_gw_hp"):
        float8.convert(model, "row")


def test_a_converted_model_can_be_copied_pickled_and_converted_again():
    model, input = network(), torch.randn(4, 7)
    ours = converted(model, "rowwise")
    for clone in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same_bits(clone(input), ours(input))
    assert_same_bits(converted(ours, "tensorwise")(input), converted(model, "tensorwise")(input))


@every_recipe
def test_zeros_give_finite_results_and_nan_reaches_the_gradients(recipe):
    adapter = converted(network(), recipe)
    nn.init.zeros_(adapter[2].weight)
    input = torch.randn(4, 7)
    input[1] = 0
    for values in (input, input * 0, input[:0]):
        assert all(result.isfinite().all() for result in results(adapter, values))
    for odd in (torch.nan, torch.inf):
        input[2, 3] = odd
        output, _, gradient = results(converted(nn.Linear(7, 3, bias=False), recipe), input)
        assert not output[2].isfinite().any() and not gradient[:, 3].isfinite().any()


@every_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_has_the_dtypes_of_a_plain_model(recipe, dtype):
    model, input = network(), torch.randn(9, 7)
    with torch.autocast("cpu", dtype):
        ours, plain = results(converted(model, recipe), input), results(model, input)
    for actual, expected in zip(ours, plain, strict=True):
        assert actual.dtype == expected.dtype
        assert 0 < (actual - expected).norm() < 0.15 * expected.norm()


@every_recipe
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(recipe, reentrant):
    model, input = converted(network(), recipe), torch.randn(9, 7)
    again = results(model, input, lambda x: checkpoint(model, x, use_reentrant=reentrant))
    torch.testing.assert_close(again, results(model, input), rtol=0, atol=0)


def test_a_frozen_weight_and_an_output_changed_in_place():
    layer, input = converted(nn.Linear(7, 5, bias=False), "tensorwise"), torch.randn(2, 3, 7)
    expected = results(layer, input, lambda x: layer(x).relu())
    layer.requires_grad_(False)
    actual = results(layer, input, lambda x: layer(x).relu_())
    torch.testing.assert_close(actual, [*expected[:2], None], rtol=0, atol=0)


@every_recipe
def test_a_gradient_penalty_reaches_the_weights(recipe):
    def penalised(model):
        (slope,) = torch.autograd.grad(model(input).sum(), input, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [model[0].weight, model[2].weight])

    model, input = network(), torch.randn(9, 7, requires_grad=True)
    for actual, expected in zip(penalised(converted(model, recipe)), penalised(model), strict=True):
        assert 0 < (actual - expected).norm() < 0.2 * expected.norm()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_an_encoder_with_hooks_evaluates_padded_batches():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    model.layers[0].register_forward_hook(lambda *_: None)
    input, padding = torch.randn(2, 3, 8), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
    expected = model(input, src_key_padding_mask=padding)
    actual = converted(model, "rowwise")(input, src_key_padding_mask=padding)
    assert 0 < (actual - expected).norm() < 0.1 * expected.norm()


def test_compile_traces_a_converted_model_whole():
    model, input = converted(network(), "rowwise"), torch.randn(9, 7)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(model, input, compiled), results(model, input))
