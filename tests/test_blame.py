"""Planted causes of NaN, each of which must be put down to the right sample and layer."""

import math
import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from nbtrain import Batches, Callback, NonFiniteError, Trainer
from nbtrain.core.callback import HOOKS
from nbtrain.testing import same_weights, toy_data, toy_model

NAN, INF = math.nan, math.inf


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Scale(nn.Module):
    "A layer with a gradient that keeps zeros and signs."

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x * self.weight


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def failure(model, data, loss=F.cross_entropy, epochs=1, **options):
    data = Batches(*data, batch_size=8, shuffle=True) if isinstance(data, tuple) else data
    trainer = Trainer(model, loss, seed=0, preflight=False, progress=False, **options)
    with pytest.raises(NonFiniteError) as caught:
        trainer.fit(data, epochs=epochs)
    print(caught.value)
    return caught.value


def blamed(error):
    return error.where, sorted(error.samples)


def positive_data(value, rows=37):
    x, y = toy_data(48)
    x = x.abs() + 0.5
    x[rows, 1] = value
    return x, y


def around(function):
    "`function` as module 1, with a BatchNorm behind it that spreads its NaN over all rows."
    return nn.Sequential(Scale(), Apply(function), toy_model())


@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_a_bad_pixel(value):
    images, labels = torch.randn(48, 1, 8, 8), torch.randint(3, (48,))
    images[37, 0, 3, 3] = value
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(72, 3))
    error = failure(model, (images, labels))
    assert blamed(error) == ("input", [37])
    assert "bad data" in str(error) and "float32[8, 1, 8, 8]" in str(error)
    assert error.batch[0].is_cpu and (~error.batch[0].isfinite()).sum() == 1


def test_an_infinite_target():
    x, y = torch.randn(48, 4), torch.randn(48, 3)
    y[11, 0] = INF
    assert blamed(failure(toy_model(), (x, y), F.mse_loss)) == ("target", [11])


def test_a_bad_input_and_a_bad_target_in_one_batch():
    x, y = torch.randn(8, 4), torch.randn(8, 3)
    x[2, 0] = y[5, 1] = NAN
    assert sorted(failure(toy_model(), (x, y), F.mse_loss).samples) == [2, 5]


@pytest.mark.parametrize(
    ("function", "value", "words"),
    [
        (torch.log, 0, "log gave infinity in module 1 (Apply)"),
        (lambda x: x.clone().log_(), -1, "log gave NaN"),
        (lambda x: 1 / x, 0, "divisor"),
        (torch.exp, 200, "exp overflowed"),
        (torch.sqrt, 0, "the gradient of sqrt gave infinity, in the backward pass of module 1"),
        (lambda x: torch.where(x > 0, x.sqrt(), 0), -1, "torch.where"),
        (lambda x: torch.where(x > 0, x.log(), 0), 0, "the gradient of log"),
        (lambda x: (x / 20).acos(), 30, "inside (-1, 1)"),
        (lambda x: x.T.log().T, 0, "log"),
        (lambda x: x.flatten().log().view_as(x), 0, "log"),
        (lambda x: x.T.flatten().log().view(4, -1).T, 0, "log"),
        (lambda x: x + x[x < 0.4].log().sum(), 0, "log"),
        (lambda x: x + x.min().log(), 0, "log"),
        (lambda x: checkpoint(torch.sqrt, x, use_reentrant=False), 0, "sqrt"),
    ],
)
def test_an_operation_out_of_its_range(function, value, words):
    error = failure(around(function), positive_data(value))
    assert blamed(error) == ("1", [37]) and words in str(error)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_block(reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.root, self.head = Scale(), Apply(torch.sqrt), toy_model()

        def forward(self, x):
            return self.head(checkpoint(self.root, self.scale(x), use_reentrant=reentrant))

    assert blamed(failure(Model(), positive_data(0))) == ("root", [37])


def test_a_custom_backward():
    class Invert(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient / ctx.saved_tensors[0]

    assert blamed(failure(around(Invert.apply), positive_data(0))) == ("1", [37])


def test_a_nan_from_numpy():
    model = around(lambda x: x + torch.from_numpy(np.where(x.numpy(force=True) == 0, NAN, 0)).float().to(x.device))
    assert blamed(failure(model, positive_data(0))) == ("1", [37])


def test_a_fault_that_hangs_on_batch_statistics():
    x, y = positive_data(-1000)
    model = nn.Sequential(nn.BatchNorm1d(4), Apply(lambda x: (x + 2.6).log()), toy_model())
    assert blamed(failure(model, (x, y))) == ("1", [37])


def test_a_fault_that_hangs_on_dropout():
    seen = []
    model = nn.Sequential(Scale(), nn.Dropout(0.02), Apply(lambda x: seen.append(x) or x.log()), toy_model())
    data = Batches(*positive_data(1), batch_size=8)
    error = failure(model, data, epochs=9)
    rows = (seen[error.step] == 0).any(1).nonzero().flatten()
    assert blamed(error) == ("2", (rows + 8 * (error.step % 6)).tolist())


def test_log_of_zero_in_the_loss():
    x, y = torch.randn(48, 4), torch.rand(48, 3) + 0.1
    y[20, 2] = 0

    def divergence(outputs, targets):
        return (targets * (targets.log() - outputs.log_softmax(1))).mean()

    error = failure(toy_model(), (x, y), divergence)
    assert blamed(error) == ("loss", [20]) and "targets.log()" in str(error)


def test_a_last_batch_of_one():
    data = Batches(*toy_data(9), batch_size=8)
    with pytest.warns(UserWarning, match="degrees of freedom"):
        error = failure(nn.Linear(4, 1), data, lambda outputs, _: outputs.std())
    assert blamed(error) == ("loss", [8]) and "batch of one" in str(error) and "other rows" not in str(error)


def test_a_huge_but_finite_target():
    x, y = torch.randn(48, 4), torch.randn(48, 3)
    y[9] = 1e30
    error = failure(toy_model(), (x, y), F.mse_loss)
    assert blamed(error) == ("loss", [9]) and "1e+30" in str(error)


def test_a_target_too_long_for_ctc():
    x, lengths = torch.randn(48, 5, 4), torch.full((48,), 2)
    lengths[30] = 6

    def ctc(outputs, lengths):
        targets = torch.tensor([1, 2] * 3).expand(len(lengths), 6)
        return F.ctc_loss(outputs.log_softmax(2).transpose(0, 1), targets, torch.full_like(lengths, 5), lengths)

    error = failure(nn.Linear(4, 3), (x, lengths), ctc)
    assert blamed(error) == ("loss", [30]) and "too long" in str(error)


class Attention(nn.Module):
    "Time runs first inside it, and its scores are (batch × heads, time, time)."

    def __init__(self, after=torch.clone):
        super().__init__()
        self.attention, self.after, self.head = nn.MultiheadAttention(4, 2), Apply(after), nn.Linear(4, 3)

    def forward(self, x, padding):
        mixed, _ = self.attention(*[x.transpose(0, 1)] * 3, key_padding_mask=padding)
        return self.head(self.after(mixed.mean(0) * x[:, 0]))


def sequences(additive=False):
    "As many time steps as a batch has rows, so that the shapes do not tell them apart."
    padding = torch.arange(8) >= torch.randint(1, 8, (48, 1))
    return (
        torch.randn(48, 8, 4),
        padding * 0.0 + torch.where(padding, -INF, 0) if additive else padding,
        toy_data(48)[1],
    )


@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_attention_row(additive):
    x, padding, y = sequences(additive)
    padding[21] = -INF if additive else True
    error = failure(Attention(), (x, padding, y))
    assert blamed(error) == ("attention", [21]) and "unmasked" in str(error)


@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_is_not_blamed(additive):
    x, padding, y = sequences(additive)
    x[13, 0] = 0
    assert blamed(failure(Attention(lambda x: x.abs().log()), (x, padding, y))) == ("after", [13])
    x[13, 0] = NAN
    assert blamed(failure(Attention(), (x, padding, y))) == ("input", [13])


def test_a_module_that_gives_a_mask_is_not_blamed():
    mask = torch.tensor([1.0, 1, 1, 0])
    model = nn.Sequential(Scale(), Apply(lambda x: x + mask.log().to(x.device)), Apply(lambda x: x.softmax(1)[:, :3]))
    model.extend([Apply(torch.log), nn.Linear(3, 3)])
    assert blamed(failure(model, positive_data(-200))) == ("3", [37])


def test_a_target_that_is_masked():
    x, y = toy_data(48)
    y = y % 2
    y[5] = 2
    model = nn.Sequential(toy_model(), Apply(lambda x: x.masked_fill(torch.arange(3, device=x.device) == 2, -INF)))
    error = failure(model, (x, y))
    assert blamed(error) == ("loss", [5]) and "module 1" in str(error)


def test_missing_targets_that_the_loss_leaves_out_are_not_blamed():
    x, y = positive_data(0)[0], torch.randn(48, 3)
    y[:, 0] = NAN
    error = failure(around(torch.log), (x, y), lambda out, y: F.mse_loss(out[~y.isnan()], y[~y.isnan()]))
    assert blamed(error) == ("1", [37])


def test_half_precision_overflow():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    nn.init.constant_(model[1].weight, 50)
    error = failure(model, positive_data(3e4), precision="fp16")
    assert blamed(error) == ("1", [37]) and "bf16" in str(error)


@pytest.mark.parametrize("rate", [3.0, 1e25])
def test_a_rate_far_too_high(rate):
    x = torch.randn(48, 4)
    error = failure(nn.Linear(4, 1), (x, x[:, :1]), F.mse_loss, epochs=30, optimizer=torch.optim.SGD, lr=rate)
    assert error.where == "loss" and "like divergence" in str(error) and "Lower the rate" in str(error)


def test_weights_that_arrive_broken():
    model = toy_model()
    model[4].weight.data[0, 0] = NAN
    error = failure(model, toy_data(8))
    assert blamed(error) == ("4.weight", list(range(8))) and "bad data" not in str(error)


def test_a_fault_in_a_weight_with_as_many_rows_as_the_batch():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 8)), nn.Linear(8, 3))
    model[0].parametrizations.weight.original1.data[2] = 0
    error = failure(model, toy_data(8))
    assert error.where.startswith("0") and len(error.samples) == 8 and "bad data" not in str(error)


@pytest.mark.parametrize("rows", [[3], [12], [31], [3, 30]])
def test_with_accumulation(rows):
    data = Batches(*positive_data(0, rows), batch_size=8)
    error = failure(around(torch.log), data, accumulate=4)
    assert blamed(error) == ("1", rows) and (error.batch[0] == 0).any()


def test_a_batch_without_weight_is_not_blamed():
    x, y = positive_data(0, 12)
    y[:8] = -100
    assert blamed(failure(around(torch.sqrt), Batches(x, y, batch_size=8), accumulate=2)) == ("1", [12])


def test_with_loader_workers():
    loader = DataLoader(TensorDataset(*positive_data(NAN)), batch_size=8, shuffle=True, num_workers=2)
    assert blamed(failure(toy_model(), loader)) == ("input", [37])


def test_a_list_of_ragged_samples():
    samples = [(torch.randn(3 + index % 7, 4), index % 3) for index in range(24)]
    samples[12][0][1, 1] = samples[14][0][0, 0] = NAN
    loader = DataLoader(samples, batch_size=8, collate_fn=lambda rows: ([x for x, _ in rows], torch.tensor([0] * 8)))
    model = nn.Sequential(Apply(lambda rows: torch.stack([row.mean(0) for row in rows])), toy_model())
    assert blamed(failure(model, loader)) == ("input", [12, 14])


def test_a_mapping_without_indices():
    x, y = torch.randn(8, 4), torch.randn(8, 3)
    y[6, 0] = NAN
    error = failure(Apply(nn.Linear(4, 3)), iter([{"x": x, "labels": y}]), F.mse_loss)
    assert blamed(error) == ("target", []) and "for row 6" in str(error)


@pytest.mark.cpu_only
def test_sparse_gradients():
    model = nn.Sequential(nn.Embedding(48, 3, sparse=True), Apply(lambda x: x.abs().sqrt()))
    model[0].weight.data[17] = 0
    error = failure(model, (torch.arange(48), toy_data(48)[1]), optimizer=torch.optim.SparseAdam)
    assert blamed(error) == ("1", [17])


def test_a_compiled_model():
    error = failure(torch.compile(around(torch.log), backend="eager"), positive_data(0))
    assert error.where.removeprefix("_orig_mod.") == "1" and error.samples == [37]


def test_a_batch_that_a_callback_spoiled():
    class Normalise(Callback):
        def on_batch_begin(self, state, batch):
            return 1 / batch[0], batch[1]

    assert blamed(failure(toy_model(), positive_data(0), callbacks=[Normalise()])) == ("input", [37])


def test_a_replay_that_does_not_reproduce():
    class Penalty(Callback):
        def after_losses(self, state, losses):
            return {"loss": losses["loss"] + (state.model[4].bias * 0).sum().sqrt()}

    error = failure(toy_model(), toy_data(8), callbacks=[Penalty()])
    assert blamed(error) == ("4.bias", list(range(8))) and "Penalty" in str(error)


def test_a_replay_that_raises():
    factors = [NAN]
    model = around(lambda x: x * factors.pop())
    error = failure(model, toy_data(8))
    assert "IndexError" in str(error) and len(error.samples) == 8
    assert same_weights(model, around(None)) and model[0].weight.grad is None


def test_the_error_can_be_pickled():
    error = failure(toy_model(), positive_data(NAN))
    error.run = None
    assert blamed(pickle.loads(pickle.dumps(error))) == ("input", [37])


class Restless(nn.Module):
    "Changes all that a forward pass can."

    def __init__(self):
        super().__init__()
        self.inner, self.generator = around(lambda x: x + x.min().log()), torch.Generator().manual_seed(0)
        self.drift = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.calls, self.total = 0, torch.zeros(())

    def forward(self, x):
        self.calls += 1
        self.total += 1
        self.drift += 1
        noise = random.random() + np.random.rand() + torch.rand((), generator=self.generator)
        return self.inner(x) * (1 + noise + (self.calls + self.total + self.drift) / 100)


def test_a_replay_is_not_felt(monkeypatch):
    def fit():
        model, heard, listener = Restless(), [], Callback()
        for hook in HOOKS:
            setattr(listener, hook, lambda *_, hook=hook: heard.append(hook))
        options = {"seed": 0, "accumulate": 2, "on_nonfinite": "skip", "preflight": False, "progress": False}
        data = Batches(*positive_data(0), batch_size=8, shuffle=True)
        run = Trainer(model, F.cross_entropy, callbacks=[listener], **options).fit(data, epochs=3)
        assert heard.count("on_nonfinite") == 3
        return model, heard, run.history["step/loss"]

    ours = fit()
    monkeypatch.setattr("nbtrain.diagnosis.blame.Blame.__call__", lambda *_: NonFiniteError("no replay"))
    without = fit()
    assert same_weights(ours[0], without[0]) and ours[1:] == without[1:]


def test_nothing_is_replayed_while_all_is_well():
    calls = []
    model = around(lambda x: calls.append(1) or x)
    Trainer(model, F.cross_entropy, preflight=False, progress=False).fit(Batches(*toy_data(), batch_size=8), steps=5)
    assert len(calls) == 5


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.cpu_only
def test_a_bad_row_beside_a_sparse_adjacency():
    class Smoothing(nn.Linear):
        def forward(self, x, adjacency):
            return super().forward(adjacency @ x)

    x, y = toy_data(16)
    x[5, 2] = NAN
    trainer = Trainer(Smoothing(4, 3), F.cross_entropy, preflight=False, progress=False)
    with pytest.raises(NonFiniteError, match="not finite, for row 5"):
        trainer.fit([(x, torch.eye(16).to_sparse_csr(), y)], steps=1)
