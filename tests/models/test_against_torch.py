"""Models beside stock torch modules, which take their weights by name."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from rnngpu.cells import gru, lstm, rnn
from rnngpu.models import Bidirectional, Output, Residual, Stack
from tests.models.support import (
    STEPS,
    TOKENS,
    assert_close,
    both,
    embedding,
    input_for,
    layer,
    random_like,
)

LENGTHS = [5, 2, 1, 4]  # torch cannot pack an empty sequence


def compare(model, module, function, x, rename=lambda name: name, **flags):
    model.to(dtype="float64")
    weights = {rename(name): torch.tensor(array) for name, array in model.params.items()}
    module.double().load_state_dict(weights)
    y, _, backward = model.vjp(x, **flags)
    (d_y,) = random_like([y])
    d_params, d_x, _ = backward(d_y)
    tensor = torch.tensor(x, requires_grad=d_x is not None)
    expected = function(tensor)
    expected.backward(torch.tensor(d_y))
    assert_close(y, expected.detach().numpy())
    for name, gradient in d_params.items():
        assert_close(gradient, module.get_parameter(rename(name)).grad.numpy(), name=name)
    if d_x is not None:
        assert_close(d_x, tensor.grad.numpy())


def ragged(module, x):
    y, state = module(pack_padded_sequence(x, LENGTHS, enforce_sorted=False))
    return pad_packed_sequence(y, total_length=STEPS)[0], state


def twins(cell, features=3, **options):
    return Bidirectional(
        layer(cell, features, **options), layer(cell, features, reverse=True, **options)
    )


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("identity", nn.Identity()),
        ("sigmoid", nn.Sigmoid()),
        ("tanh", nn.Tanh()),
        ("relu", nn.ReLU()),
        ("softmax", nn.Softmax(-1)),
    ],
)
def test_an_embedding_and_an_output_are_torchs_sequential(activation, function):
    module = nn.Sequential(nn.Embedding(TOKENS, 3), nn.Linear(3, 4), function)
    compare(
        Stack(embedding(), Output(3, 4, activation, rng=0)), module, module, input_for("tokens")
    )


def test_a_stack_of_unlike_and_residual_layers():
    model = Stack(
        layer(lstm.variant(proj_size=2), 3, 4),
        Residual(layer(gru, 2, 2, bias=False)),
        layer(rnn.variant(nonlinearity="relu"), 2, 5),
    )
    module = nn.ModuleList(
        [nn.LSTM(3, 4, proj_size=2), nn.GRU(2, 2, bias=False), nn.RNN(2, 5, nonlinearity="relu")]
    )

    def function(x):
        x = ragged(module[0], x)[0]
        return ragged(module[2], x + ragged(module[1], x)[0])[0]

    compare(model, module, function, input_for(), lengths=LENGTHS)


def test_merging_at_every_layer_is_torchs_deep_bidirectional_lstm():
    module = nn.LSTM(3, 3, num_layers=2, bidirectional=True)
    compare(
        Stack(twins(lstm), twins(lstm, 6)),
        module,
        lambda x: ragged(module, x)[0],
        input_for(),
        lambda name: name[2:].replace("_l0", f"_l{name[0]}"),
        lengths=LENGTHS,
    )


@pytest.mark.parametrize("merge", ["concat", "sum"])
def test_unlike_stacks_merged_at_the_top(merge):
    model = Bidirectional(
        Stack(layer(lstm), layer(gru)),
        Stack(layer(gru, reverse=True), layer(rnn, reverse=True)),
        merge,
    )
    module = nn.ModuleList([nn.LSTM(3, 3), nn.GRU(3, 3), nn.GRU(3, 3), nn.RNN(3, 3)])

    def function(x):
        forward = module[1](module[0](x)[0])[0]
        backward = module[3](module[2](x.flip(0))[0])[0].flip(0)
        return forward + backward if merge == "sum" else torch.cat([forward, backward], -1)

    def rename(name):
        return f"{int(name[0]) + 2}{name[1:-8]}" if name.endswith("_reverse") else name

    compare(model, module, function, input_for(), rename)


def test_a_classifier_reads_each_directions_final_state():
    model = Stack(words=embedding(), rnn=twins(gru, final=True), head=Output(6, 2, rng=0))
    module = nn.ModuleDict(
        {
            "words": nn.Embedding(TOKENS, 3),
            "rnn": nn.GRU(3, 3, bidirectional=True),
            "head": nn.Linear(6, 2),
        }
    )

    def function(tokens):
        return module.head(torch.cat(list(ragged(module.rnn, module.words(tokens))[1]), -1))

    compare(model, module, function, input_for("tokens"), lengths=LENGTHS)


def test_the_state_lists_the_layers_in_order():
    x, first, second = input_for(), both(), layer(gru, 6, 2)
    y, (h, c, h_reverse) = first(x)
    assert (h == y[-1, :, :3]).all() and (h_reverse == y[0, :, 3:]).all()
    np.testing.assert_equal(Stack(first, second)(x)[1], (h, c, h_reverse, *second(y)[1]))
