"""`expect` and `check_gradient`."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, streams
from torch import nn

from nbtrain import ConfigError
from nbtrain.expectations import check_gradient, expect

X = torch.zeros(2, 3, 3)


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ("b n n", {"b": 2, "n": 3}),
        ("2, _, n", {"n": 3}),
        ("... n", {"n": 3}),
        ("b ... 3 3", {"b": 2}),
        (("b", None, -1), {"b": 2}),
        ((..., 3), {}),
        (X.shape, {}),
    ],
)
def test_shapes_that_fit(shape, sizes):
    assert expect(X, shape) == sizes


@pytest.mark.parametrize(
    ("tensor", "wanted", "words"),
    [
        (X, {"shape": "n n _"}, "is 3, not n = 2"),
        (X, {"shape": ()}, "3 dimensions"),
        (X, {"shape": "a b c d ..."}, "at least 4"),
        (X, {"dtype": (int, torch.float16)}, "not int or torch.float16"),
        (X.bool(), {"dtype": int}, "torch.bool"),
        (X, {"device": "cuda"}, "on cpu, not cuda"),
        (X, {"range": (1, None)}, "18 values outside"),
        (torch.tensor([math.nan]), {"range": (None, None)}, "1 NaN"),
        (torch.tensor([5], dtype=torch.uint8), {"range": (256, 300)}, "outside"),
    ],
)
def test_what_does_not_fit(tensor, wanted, words):
    with pytest.raises(ValueError, match=words):
        expect(tensor, **wanted)


@pytest.mark.parametrize("wrong", [{"shape": "... a ..."}, {"shape": "a*b"}, {"dtype": "float"}, {"range": (1, 0)}])
def test_expectations_that_mean_nothing(wrong):
    with pytest.raises(ConfigError):
        expect(X, **wrong)


def test_a_module_is_checked_and_left_alone():
    torch.manual_seed(0)
    loss, logits = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2, 3])), torch.randn(4, 3)
    assert check_gradient(loss, logits, torch.tensor([0, 1, 2, 0])) < 1e-6
    assert loss.weight.dtype == torch.float32 and not logits.requires_grad
    before = streams()
    assert check_gradient(lambda x: {"loss": F.dropout(x).square().sum()}, logits) < 1e-6
    assert_same(before, streams())


class Wrong(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda a, b: (a + Wrong.apply(b)).sum(), "finite differences"),
        (lambda a, b: (a + (b - 1).sqrt()).sum(), "input 1 is not finite"),
        (lambda a, b: (a + b).sum().detach(), "no gradient"),
        (lambda a, b: ((a + b / 100 + 1e3) - 1e3).square().sum(), "right in float64"),
    ],
)
def test_wrong_gradients(loss, words):
    with pytest.raises(ValueError, match=words):
        check_gradient(loss, *(torch.ones(2, dtype=torch.bfloat16, requires_grad=True) for _ in range(2)))
