"""Small programs with one mistake each, their repairs, and correct programs that look odd."""

import copy
import math
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils import data as td

from nbtrain import Batches, Callback, Phase, Trainer, accuracy, cosine, one_cycle

BUGGY, CORRECT = {}, {}


def mistake(check, *spellings):
    "Register `program(bug)`, or `program(bug, spelling)` for each spelling."

    def register(program):
        for number, spelling in enumerate(spellings or [None]):
            name = f"{program.__name__}-{number}"
            BUGGY[name] = (check, partial(program, spelling=spelling) if spellings else program)

    return register


def correct(*spellings):
    def register(program):
        for number, spelling in enumerate(spellings or [None]):
            CORRECT[f"{program.__name__}-{number}"] = partial(program, spelling) if spellings else program

    return register


class Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Rows(td.Dataset):
    "A lazy data set."

    def __init__(self, X, y, transform=None):
        self.X, self.y, self.transform = X, y, transform

    def __len__(self):
        return len(self.X)

    def __getitem__(self, index):
        return self.transform(self.X[index]) if self.transform else self.X[index], self.y[index]


def mlp(*last, inputs=6, outputs=3, width=32):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs), *last)


def cnn(*first):
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)]
    return nn.Sequential(*first, *layers)


def blobs(rows=320, classes=3):
    y = torch.randint(classes, (rows,))
    return torch.randn(rows, 6) + 1.5 * torch.eye(classes, 6)[y], y


def line(rows=320):
    X = torch.randn(rows, 6)
    return X, X @ torch.randn(6, 1) / 2 + 0.1 * torch.randn(rows, 1)


def images(rows=320):
    return torch.rand(rows, 1, 8, 8), torch.randint(3, (rows,))


def text(length=13):
    return torch.randint(1, 20, (320, length))


def loader(*columns, shuffle=False, **options):
    return td.DataLoader(td.TensorDataset(*columns), 32, shuffle, **options)


def lazy(X, y, shuffle=False, transform=None, **options):
    return td.DataLoader(Rows(X, y, transform), 32, shuffle, **options)


def batches(*columns, shuffle=False):
    return Batches(*columns, batch_size=32, shuffle=shuffle)


def listed(*columns, shuffle=False):
    order = torch.randperm(len(columns[0])) if shuffle else slice(None)
    return list(zip(*(column[order].split(32) for column in columns)))


def named(X, y, shuffle=False):
    return Batches({"input": X, "labels": y}, batch_size=32, shuffle=shuffle)


FORMS = (loader, lazy, batches, listed, named)


def split(*columns, form=loader):
    return form(*(each[:256] for each in columns), shuffle=True), form(*(each[256:] for each in columns))


def check(model=None, loss=F.cross_entropy, data=None, schedule=None, epochs=10, **options):
    loss = None if {"step", "phases"} & options.keys() else loss
    trainer = Trainer(model or mlp(), loss, **options)
    return trainer.check(*(data or split(*blobs())), epochs=epochs, schedule=schedule)


def by_token(scores, targets):
    return F.cross_entropy(scores.flatten(0, 1), targets.flatten())


def transformer(causal=True, batch_first=True, diagonal=1):
    def forward(self, tokens):
        length = tokens.shape[1]
        mask = torch.ones(length, length, dtype=torch.bool).triu(diagonal) if causal else None
        return self.head(self.block(self.embed(tokens), src_mask=mask))

    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
    return Net(forward, embed=nn.Embedding(20, 16), block=block, head=nn.Linear(16, 20))


def recurrent(**options):
    rnn = nn.LSTM(8, 8, batch_first=True, **options)
    parts = {"embed": nn.Embedding(20, 8), "rnn": rnn, "head": nn.Linear(8 + 8 * rnn.bidirectional, 20)}
    return Net(lambda self, tokens: self.head(self.rnn(self.embed(tokens))[0]), **parts)


# The data


@mistake("no_nan_values", *FORMS)
def nan_in_one_row(bug, spelling):
    X, y = blobs()
    X[201, 4] = math.nan if bug else 0
    return check(data=split(X, y, form=spelling))


@mistake("no_inf_values", 10, 300)
def infinite_target(bug, spelling):
    X, y = line()
    y[spelling] = math.inf if bug else 0
    return check(mlp(outputs=1), F.mse_loss, split(X, y))


@mistake("label_range", *FORMS)
def one_stray_label(bug, spelling):
    X, y = blobs()
    y[250] = 3 if bug else 2
    return check(data=split(X, y, form=spelling))


@mistake("label_range", F.cross_entropy, lambda out, y: -out.log_softmax(1).gather(1, y[:, None]).mean())
def negative_label(bug, spelling):
    X, y = blobs()
    y[300] = -1 if bug else 0
    return check(loss=spelling, data=split(X, y))


@mistake("label_range", 1, -1)
def labels_not_from_zero(bug, spelling):
    X, y = blobs()
    return check(data=split(X, y + spelling * bug))


@mistake("label_range", (nn.BCEWithLogitsLoss(), nn.Identity()), (nn.BCELoss(), nn.Sigmoid()))
def signs_for_labels(bug, spelling):
    X, y = blobs(classes=2)
    return check(mlp(spelling[1], outputs=1), spelling[0], split(X, (y * 2.0 - 1 if bug else y * 1.0)[:, None]))


@mistake("label_range")
def token_beyond_the_table(bug):
    tokens = text()
    tokens[100, 0] = 20 if bug else 19
    return check(recurrent(), by_token, split(tokens[:, :-1], tokens[:, 1:]))


@mistake("split_overlap", *FORMS)
def overlapping_slices(bug, spelling):
    X, y = blobs()
    start = 246 if bug else 256
    return check(data=(spelling(X[:256], y[:256], shuffle=True), spelling(X[start:], y[start:])))


@mistake("split_overlap")
def overlapping_samplers(bug):
    dataset = Rows(*blobs())
    parts = (range(256), range(200 if bug else 256, 320))
    return check(data=[td.DataLoader(dataset, 32, sampler=td.SubsetRandomSampler(part)) for part in parts])


@mistake("split_overlap")
def oversampled_before_the_split(bug):
    X, y = blobs()
    rows = torch.randint(160, (320,)) if bug else torch.arange(320)
    return check(data=split(X[rows], y[rows]))


@mistake("split_scale", lambda x: x / 255, lambda x: (x - 0.5) / 0.5, lambda x: (x - 0.13) / 0.31, lambda x: x - 0.5)
def only_training_is_normalised(bug, spelling):
    X, y = images()
    return check(
        cnn(), data=(lazy(X[:256], y[:256], True, spelling), lazy(X[256:], y[256:], False, None if bug else spelling))
    )


@mistake("split_scale", slice(None), 2)
def other_units_in_validation(bug, spelling):
    X, y = blobs()
    X[256:, spelling] *= 12 if bug else 1
    return check(data=split(X, y))


@mistake("unseen_classes", *FORMS)
def class_only_in_validation(bug, spelling):
    X, y = blobs()
    y[:256] %= 2 if bug else 3
    return check(data=split(X, y, form=spelling))


@mistake(
    "label_balance", (2, F.cross_entropy), (1, lambda out, y: F.binary_cross_entropy_with_logits(out[:, 0], y * 1.0))
)
def one_in_fifty(bug, spelling):
    X, _ = blobs()
    return check(mlp(outputs=spelling[0]), spelling[1], split(X, (torch.arange(320) % (50 if bug else 5) == 0).long()))


@mistake(
    "label_leak",
    lambda y: y,
    lambda y: 3 - y / 2,
    lambda y: y + 0.05 * torch.randn(len(y)),
    lambda y: y + 0.5 * torch.rand(len(y)),
)
def label_among_the_features(bug, spelling):
    X, y = blobs()
    X[:, 5] = spelling(y.float()) if bug else X[:, 5]
    return check(data=split(X, y))


@mistake("label_leak", 0, 0.01)
def target_among_the_features(bug, spelling):
    X, y = line()
    return check(
        mlp(inputs=7, outputs=1),
        F.mse_loss,
        split(torch.cat([X, y * bug + (spelling if bug else 1) * torch.randn(320, 1)], 1), y),
    )


@mistake("sorted_labels", *FORMS)
def sorted_by_class(bug, spelling):
    X, y = blobs()
    return check(data=[spelling(X[y.argsort()], y.sort().values, shuffle=not bug)])


@mistake("input_scale", 255, 1000)
def raw_pixels(bug, spelling):
    X, y = images()
    return check(cnn(), data=split(X * (spelling if bug else 1), y))


@mistake("input_scale")
def one_column_in_dollars(bug):
    X, y = blobs()
    X[:, 0] = X[:, 0] * 1e4 + 5e4 if bug else X[:, 0]
    return check(data=split(X, y))


NOISES = (
    lambda x: x + torch.randn_like(x) / 9,
    lambda x: x * np.random.uniform(0.9, 1.1),
    lambda x: x.flip(-1) if random.random() < 0.5 else x,
)


@mistake("random_validation", *NOISES)
def augmented_validation(bug, spelling):
    X, y = images()
    return check(
        cnn(), data=(lazy(X[:256], y[:256], True, spelling), lazy(X[256:], y[256:], False, spelling if bug else None))
    )


class Jitter:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, x):
        return x + self.generator.uniform(-0.1, 0.1)


def reseed(worker):
    info = td.get_worker_info()
    info.dataset.transform.generator = np.random.default_rng(info.seed)


@mistake("repeated_augmentation", np.random.default_rng, random.Random)
def generator_copied_to_workers(bug, spelling):
    options = {"num_workers": 2, "worker_init_fn": None if bug else reseed, "multiprocessing_context": "fork"}
    return check(data=[lazy(*blobs(), True, Jitter(spelling(0)), **options)])


@mistake("repeated_augmentation")
def workers_seeded_by_number(bug):
    options = {"num_workers": 2, "worker_init_fn": np.random.seed if bug else None, "multiprocessing_context": "fork"}
    return check(data=[lazy(*blobs(), True, NOISES[1], **options)])


@mistake("repeated_augmentation", torch.manual_seed, np.random.seed)
def seeded_in_the_transform(bug, spelling):
    def transform(x):
        if bug:
            spelling(0)
        return NOISES[0](NOISES[1](x))

    return check(data=[lazy(*blobs(), True, transform)])


@mistake("data_mutation", lambda x: x.mul_(0.5), lambda x: x.add_(torch.randn(6) / 9))
def transform_in_place(bug, spelling):
    return check(data=[lazy(*blobs(), True, spelling if bug else lambda x: spelling(x.clone()))])


@mistake("constant_inputs", loader, lazy)
def pixels_cast_to_integers(bug, spelling):
    X, y = images()
    return check(cnn(), data=[spelling(X.long().float() if bug else X, y)])


@mistake("last_batch", *FORMS)
def lone_sample_under_batchnorm(bug, spelling):
    return check(mlp(nn.BatchNorm1d(3)), data=[spelling(*blobs(257 if bug else 258))])


# The model and the loss


def softmax_by_hand(x):
    return x.exp() / x.exp().sum(1, keepdim=True)


@mistake(
    "double_activation", nn.Softmax(1), Then(softmax_by_hand), nn.Sigmoid(), Then(lambda x: x.log_softmax(-1).exp())
)
def softmax_before_cross_entropy(bug, spelling):
    return check(mlp(spelling) if bug else mlp(), nn.CrossEntropyLoss())


@mistake("double_activation", "fp32", "bf16", "fp16")
def softmax_in_a_step(bug, spelling):
    def step(model, batch):
        scores = model(batch[0])
        return F.nll_loss(F.log_softmax(scores.softmax(-1) if bug else scores, dim=1), batch[1])

    return check(step=step, precision=spelling, accumulate=2)


@mistake("double_activation", nn.Sigmoid(), Then(lambda x: 1 / (1 + torch.exp(-x))))
def sigmoid_before_logits(bug, spelling):
    X, y = blobs(classes=2)
    return check(mlp(*[spelling] * bug, nn.Flatten(0), outputs=1), nn.BCEWithLogitsLoss(), split(X, y.float()))


@mistake("log_probabilities", nn.Identity(), nn.Softmax(1), nn.ReLU())
def scores_into_nll(bug, spelling):
    return check(mlp(spelling if bug else nn.LogSoftmax(1)), nn.NLLLoss())


@mistake("log_probabilities", nn.Identity(), nn.Softmax(1))
def scores_into_kl(bug, spelling):
    X, _ = blobs()
    return check(
        mlp(spelling if bug else nn.LogSoftmax(1)), nn.KLDivLoss(reduction="batchmean"), split(X, X[:, :3].softmax(1))
    )


@mistake("log_probabilities")
def scores_into_ctc(bug):
    def loss(scores, targets):
        scores = (scores if bug else scores.log_softmax(2)).transpose(0, 1)
        return F.ctc_loss(scores, targets, [13] * len(targets), [4] * len(targets))

    return check(recurrent(), loss, split(text(), text(4)))


@mistake(
    "normalized_dimension",
    (nn.LogSoftmax, F.nll_loss),
    (nn.LogSoftmax, F.cross_entropy),
    (nn.Softmax, lambda p, y: F.nll_loss(p.log(), y)),
)
def over_the_batch(bug, spelling):
    return check(mlp(spelling[0](0 if bug else 1)), spelling[1])


@mistake("broadcast", nn.MSELoss(), F.l1_loss, F.smooth_l1_loss, lambda out, y: ((y - out) ** 2).mean())
def column_against_vector(bug, spelling):
    X, y = line()
    return check(mlp(outputs=1), spelling, split(X, y[:, 0] if bug else y))


@mistake("broadcast")
def vector_against_column_inside_the_model(bug):
    def forward(self, input, labels):
        return (self.net(input)[:, 0] - (labels if bug else labels[:, 0])).abs().mean()

    return check(Net(forward, net=mlp(outputs=1)), None, split(*line(), form=named))


@mistake(
    "output_range",
    nn.ReLU(),
    nn.Sigmoid(),
    nn.Tanh(),
    nn.Softplus(),
    Then(lambda x: x.clamp(0, 1)),
    Then(torch.exp),
    Then(torch.abs),
)
def bounded_regression(bug, spelling):
    X, y = line()
    return check(mlp(*[spelling] * bug, outputs=1), F.mse_loss, split(X, 3 * y))


@mistake("output_range")
def sigmoid_decoder_for_standardised_inputs(bug):
    def step(model, batch):
        return (model(batch) - batch).pow(2).sum(1).mean()

    return check(
        mlp(nn.Sigmoid(), outputs=6), step=step, data=split((torch.randn if bug else torch.rand)(320, 6), form=batches)
    )


@mistake("sample_leak", nn.LSTM, nn.GRU)
def no_batch_first(bug, spelling):
    model = Net(
        lambda self, x: self.head(self.rnn(x)[0][:, -1]), rnn=spelling(8, 8, batch_first=not bug), head=nn.Linear(8, 3)
    )
    X, y = images()
    return check(model, data=split(X[:, 0], y))


@mistake("sample_leak", *FORMS)
def view_for_permute(bug, spelling):
    def forward(self, input):
        x = input.view(8, -1, 8) if bug else input[:, 0].transpose(0, 1)
        return self.head(self.rnn(x)[1][0])

    return check(Net(forward, rnn=nn.GRU(8, 8), head=nn.Linear(8, 3)), data=split(*images(), form=spelling))


@mistake("sample_leak", listed, loader)
def attention_across_the_batch(bug, spelling):
    model = nn.Sequential(transformer(False, batch_first=not bug), Then(lambda x: x.mean(1)))
    return check(model, data=split(text(), torch.randint(3, (320,)), form=spelling))


def convolutional(bug):
    def forward(self, tokens):
        return self.conv(F.pad(self.embed(tokens).transpose(1, 2), (1, 1) if bug else (2, 0))).transpose(1, 2)

    return Net(forward, embed=nn.Embedding(20, 8), conv=nn.Conv1d(8, 20, 3))


@mistake(
    "future_leak",
    lambda bug: transformer(not bug),
    lambda bug: transformer(diagonal=1 + bug),
    lambda bug: recurrent(bidirectional=bug),
    convolutional,
)
def sees_the_future(bug, spelling):
    tokens = text()
    return check(spelling(bug), by_token, split(tokens[:, :-1], tokens[:, 1:]))


@mistake("future_leak")
def sees_the_future_in_a_step(bug):
    def step(model, tokens):
        return F.cross_entropy(model(tokens)[:, :-1].transpose(1, 2), tokens[:, 1:])

    return check(transformer(not bug), step=step, data=split(text(), form=batches))


@mistake("target_shift", transformer, recurrent)
def unshifted(bug, spelling):
    tokens = text()
    return check(spelling(), by_token, split(tokens[:, :-1], tokens[:, :-1] if bug else tokens[:, 1:]))


@mistake("unregistered_layers", list, tuple, lambda layers: dict(enumerate(layers)))
def plain_container(bug, spelling):
    layers = (spelling if bug else nn.ModuleList)([nn.Linear(6, 6), nn.Linear(6, 6)])
    return check(Net(lambda self, x: self.head(self.layers[1](self.layers[0](x).relu())), layers=layers, head=mlp()))


@mistake("unregistered_layers")
def layer_made_in_forward(bug):
    first = {} if bug else {"first": nn.Linear(6, 6)}
    return check(Net(lambda self, x: self.head((nn.Linear(6, 6) if bug else self.first)(x)), head=mlp(), **first))


@mistake(
    "unused_parameters",
    lambda layer, x: layer(x).detach(),
    lambda layer, x: x,
    lambda layer, x: torch.no_grad()(layer)(x),
)
def cut_off(bug, spelling):
    return check(
        Net(
            lambda self, x: self.head(spelling(self.body, x) if bug else self.body(x)), body=nn.Linear(6, 6), head=mlp()
        )
    )


@mistake(
    "eval_dropout",
    lambda x: F.dropout(x, 0.2),
    lambda x: nn.Dropout()(x),
    lambda x: torch.dropout(x, 0.2, True),
    lambda x: x * torch.bernoulli(torch.full_like(x, 0.8)),
    lambda x: x * (torch.rand_like(x) > 0.2),
)
def dropout_stays_on(bug, spelling):
    return check(Net(lambda self, x: self.net(spelling(x) if bug or self.training else x), net=mlp()))


@mistake("symmetric_init", (0, nn.ReLU), (0, nn.Sigmoid), (0.05, nn.Tanh), (0.01, nn.ReLU))
def constant_weights(bug, spelling):
    model = nn.Sequential(nn.Linear(6, 16), spelling[1](), nn.Dropout(0.1), nn.Linear(16, 3))
    for parameter in model.parameters() if bug else ():
        nn.init.constant_(parameter, spelling[0])
    return check(model)


@mistake("initial_loss", nn.init.normal_, partial(nn.init.uniform_, a=-3, b=3))
def huge_weights(bug, spelling):
    model = mlp(width=128)
    for parameter in model.parameters() if bug else ():
        spelling(parameter)
    return check(model)


@mistake("ignores_input", lambda x: x * 0, torch.ones_like, torch.randn_like, lambda x: (x - 100).relu())
def input_is_dropped(bug, spelling):
    return check(nn.Sequential(Then(spelling), mlp()) if bug else mlp())


@mistake("unregistered_layers")
def parameter_converted_after_it_was_made(bug):
    shift = nn.Parameter(torch.zeros(6).double()).float() if bug else nn.Parameter(torch.zeros(6))
    return check(Net(lambda self, x: self.head(x + self.shift), head=mlp(), shift=shift))


@mistake("normalized_dimension")
def over_time(bug):
    model, tokens = nn.Sequential(recurrent(), nn.LogSoftmax(1 if bug else 2)), text()
    return check(model, lambda out, y: F.nll_loss(out.flatten(0, 1), y.flatten()), split(tokens[:, :-1], tokens[:, 1:]))


@mistake("normalized_dimension", (-1, 1), (-1,))
def cross_entropy_of_one_score(bug, spelling):
    X, y = blobs(classes=2)
    model, loss = mlp(Then(lambda x: x.view(spelling)), outputs=1), nn.CrossEntropyLoss if bug else nn.BCEWithLogitsLoss
    return check(model, loss(), split(X, y.float().view(spelling)))


# The optimizer and the schedule


@mistake("optimizer_parameters", "head only", "head replaced", "another model", "frozen", "all frozen")
def wrong_parameters(bug, spelling):
    model = mlp()
    if bug and "frozen" in spelling:
        (model if spelling == "all frozen" else model[0]).requires_grad_(False)
    owner = {"head only": model[2], "another model": copy.deepcopy(model), "frozen": model[0]}.get(spelling, model)
    optimizer = Adam((owner if bug else model).parameters())
    if bug and spelling == "head replaced":
        model[2] = nn.Linear(32, 3)
    return check(model, optimizer=optimizer)


@mistake("learning_rate", (Adam, 0), (SGD, 0), (Adam, 1), (Adam, 10), (SGD, 100), (SGD, 1e4))
def bad_rate(bug, spelling):
    return check(mlp(width=64), optimizer=spelling[0], lr=spelling[1] if bug else 0.01)


@mistake("learning_rate")
def regression_diverges(bug):
    return check(mlp(outputs=1), F.mse_loss, split(*line()), optimizer=SGD, lr=2 if bug else 0.05)


SCHEDULES = (
    lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps),
    lambda optimizer, steps: lr_scheduler.CosineAnnealingLR(optimizer, steps),
    lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / steps)),
    lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2),
    lambda optimizer, steps: lr_scheduler.StepLR(optimizer, steps // 3),
    lambda optimizer, steps: lr_scheduler.PolynomialLR(optimizer, steps),
)


@mistake("schedule_length", *SCHEDULES)
def made_for_epochs(bug, spelling):
    optimizer = Adam((model := mlp()).parameters())
    return check(model, optimizer=optimizer, schedule=spelling(optimizer, 10 if bug else 80))


@mistake(
    "schedule_length",
    *SCHEDULES[:2],
    lambda optimizer, steps: lr_scheduler.LinearLR(optimizer, 0.01, total_iters=steps // 4),
)
def made_for_longer(bug, spelling):
    return check(epochs=40, schedule=lambda optimizer, steps: spelling(optimizer, steps * (10 if bug else 1)))


# The dry run


@mistake("training_step", "width", "dtype", "unreduced", "detached", "not finite")
def step_fails(bug, spelling):
    X, y = blobs()
    losses = {
        "unreduced": nn.CrossEntropyLoss(reduction="none"),
        "detached": lambda out, y: (out.argmax(1) != y).float().mean(),
        "not finite": lambda out, y: F.nll_loss(out.log(), y),
    }
    X = {"width": X[:, :5], "dtype": X.double()}.get(spelling, X) if bug else X
    return check(loss=losses.get(spelling * bug, F.cross_entropy), data=split(X, y))


@mistake("validation_step", lambda X, y: loader(X[:, :5], y), lambda X, y: loader(X))
def validation_fails(bug, spelling):
    return check(data=(loader(*blobs()), (spelling if bug else loader)(*blobs())))


@mistake("metrics", F.mse_loss, lambda out, y: out.argmax(1) == y)
def metric_fails(bug, spelling):
    return check(metrics={"score": spelling if bug else accuracy})


@mistake("data_loading", lambda x: x[:3], lambda x: x[7])
def one_sample_fails(bug, spelling):
    X, y = blobs()
    return check(data=[lazy(X, y, True, lambda x: spelling(x) if bug and x[0] == X[77, 0] else x)])


# Correct, but unusual


@correct(False, True)
def frozen_backbone(all_given):
    model = nn.Sequential(mlp(nn.BatchNorm1d(6), outputs=6).requires_grad_(False).eval(), mlp())
    return check(model, optimizer=Adam((model if all_given else model[1]).parameters()))


@correct()
def low_rank_adapter():
    parts = {"down": nn.Parameter(torch.randn(6, 2) / 3), "up": nn.Parameter(torch.zeros(2, 3))}
    return check(Net(lambda self, x: self.base(x) + x @ self.down @ self.up, base=mlp().requires_grad_(False), **parts))


@correct()
def zeroed_gate_and_head():
    model = Net(
        lambda self, x: self.head(x + self.gate(x) * self.body(x)),
        gate=nn.Linear(6, 6),
        body=mlp(outputs=6),
        head=nn.Linear(6, 3),
    )
    for parameter in (*model.gate.parameters(), *model.head.parameters()):
        nn.init.zeros_(parameter)
    return check(model)


@correct()
def tied_weights():
    model, tokens = transformer(), text()
    model.head.weight = model.embed.weight
    return check(model, by_token, split(tokens[:, :-1], tokens[:, 1:]))


@correct(F.mse_loss, F.binary_cross_entropy)
def autoencoder(loss):
    X = torch.rand(320, 6)
    return check(mlp(nn.Sigmoid(), outputs=6, width=3), loss, split(X, X))


@correct()
def sequence_autoencoder():
    tokens = text()
    return check(recurrent(bidirectional=True), by_token, split(tokens, tokens))


@correct()
def variational_autoencoder():
    def forward(self, x):
        mean, log_variance = self.encode(x).chunk(2, 1)
        return self.decode(mean + torch.randn_like(mean) * (log_variance / 2).exp()), mean, log_variance

    def step(model, batch):
        out, mean, log_variance = model(batch[0])
        kl = -(1 + log_variance - mean**2 - log_variance.exp()).sum() / 2
        return (F.binary_cross_entropy(out, batch[0], reduction="sum") + kl) / len(out)

    model = Net(forward, encode=mlp(outputs=4), decode=mlp(nn.Sigmoid(), inputs=2, outputs=6))
    return check(model, step=step, data=split(torch.rand(320, 6)))


@correct(0.5, 0.05, 0.01)
def two_towers(temperature):
    def forward(self, a, b):
        return F.normalize(self.one(a)) @ F.normalize(self.other(b)).T / temperature

    def step(model, batch):
        return F.cross_entropy(model(*batch), torch.arange(len(batch[0])))

    return check(Net(forward, one=mlp(outputs=8), other=mlp(outputs=8)), step=step, data=split(blobs()[0], blobs()[0]))


@correct()
def metric_learning_on_new_identities():
    def loss(points, identities):
        distances, same = torch.cdist(points, points), identities[:, None] == identities
        return torch.where(same, distances, (1 - distances).relu()).mean()

    return check(mlp(outputs=64), loss, split(blobs()[0], torch.arange(320) // 8))


@correct()
def momentum_teacher():
    def step(model, batch):
        with torch.no_grad():
            for ours, theirs in zip(model.student.parameters(), model.teacher.parameters()):
                theirs.lerp_(ours, 0.01)
        return F.mse_loss(F.normalize(model.student(batch[0] + torch.randn(6))), F.normalize(model.teacher(batch[0])))

    return check(Net(None, student=mlp(), teacher=mlp().requires_grad_(False)), step=step)


@correct()
def distillation_from_a_hidden_teacher():
    def step(model, batch):
        with torch.no_grad():
            soft = (model.teachers[0](batch[0]) / 2).softmax(1)
        scores = model(batch[0])
        return F.kl_div((scores / 2).log_softmax(1), soft, reduction="batchmean") + F.cross_entropy(scores, batch[1])

    return check(Net(lambda self, x: self.net(x), net=mlp(), teachers=[mlp()]), step=step)


@correct(
    lambda optimizer, steps: lr_scheduler.LambdaLR(
        optimizer, lambda step: min(step / 10, (steps - step) / (steps - 10))
    ),
    lambda optimizer, steps: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 10),
    lambda optimizer, steps: lr_scheduler.CyclicLR(optimizer, 1e-4, 1e-2, 10),
    lambda optimizer, steps: lr_scheduler.ExponentialLR(optimizer, 0.95),
    lambda optimizer, steps: lr_scheduler.ReduceLROnPlateau(optimizer),
    lambda optimizer, steps: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.01, total_iters=8), lr_scheduler.CosineAnnealingLR(optimizer, steps - 8)],
        [8],
    ),
    one_cycle(0.1),
    cosine(0.1),
)
def schedules(schedule):
    return check(schedule=schedule)


@correct(
    (Adam, 0.05),
    (SGD, 1.0),
    (partial(SGD, lr=0.5, momentum=0.9), None),
    (torch.optim.RMSprop, 0.01),
    (torch.optim.Adadelta, 1),
    (torch.optim.Adagrad, 0.1),
)
def bold_rates(spelling):
    return check(mlp(width=64), optimizer=spelling[0], lr=spelling[1])


@correct(nn.CrossEntropyLoss(), nn.BCEWithLogitsLoss())
def soft_labels(loss):
    X, _ = blobs()
    return check(loss=loss, data=split(X, X[:, :3].softmax(1)))


@correct()
def mixup_in_the_step():
    def step(model, batch):
        (x, y), order = batch, torch.randperm(len(batch[0]))
        scores = model(0.7 * x + 0.3 * x[order])
        return 0.7 * F.cross_entropy(scores, y) + 0.3 * F.cross_entropy(scores, y[order])

    return check(step=step)


@correct(-100, 0)
def padding(ignored):
    def collate(rows):
        pad = partial(nn.utils.rnn.pad_sequence, batch_first=True)
        return pad([row[:-1] for row in rows]), pad([row[1:] for row in rows], padding_value=ignored)

    rows = [row[: random.randint(5, 13)] for row in text()]
    data = [td.DataLoader(part, 32, collate_fn=collate) for part in (rows[:256], rows[256:])]
    return check(recurrent(), lambda out, y: F.cross_entropy(out.transpose(1, 2), y, ignore_index=ignored), data)


@correct()
def masked_language_model():
    def collate(rows):
        tokens = torch.stack(rows)
        hidden = torch.rand(tokens.shape) < 0.15
        return tokens.masked_fill(hidden & (torch.rand(tokens.shape) < 0.8), 0), tokens.masked_fill(~hidden, -100)

    return check(transformer(False), by_token, [td.DataLoader(list(text()), 32, collate_fn=collate) for _ in range(2)])


@correct()
def time_first_batches():
    model = Net(
        lambda self, x: self.head(self.rnn(self.embed(x))[0]),
        embed=nn.Embedding(20, 8),
        rnn=nn.GRU(8, 8),
        head=nn.Linear(8, 20),
    )
    return check(model, by_token, [[(part.T[:-1], part.T[1:]) for part in text().split(32)]])


@correct(
    lambda t: (t / 9).sin() + 0.05 * torch.randn(len(t)),
    lambda t: t / 100 + (t / 5).sin(),
    lambda t: torch.randn(len(t)).cumsum(0) / 10,
)
def time_series_in_order(series):
    windows = series(torch.arange(326.0)).unfold(0, 7, 1)
    return check(mlp(outputs=1), F.mse_loss, [loader(part[:, :6], part[:, 6:]) for part in windows.split(256)])


@correct()
def constant_borders():
    X, y = images()
    return check(cnn(), data=split(F.pad(X[..., 2:6, 2:6], (2,) * 4), y))


@correct()
def noise_in_training_only():
    X, y = blobs()
    X[:, 5] = (torch.rand(320) < 0.05) / 50
    return check(data=(lazy(X[:256], y[:256], True, NOISES[0]), lazy(X[256:], y[256:])))


@correct(Then(lambda x: x / 255), nn.Sequential(Then(lambda x: x.float()), nn.BatchNorm2d(1)))
def model_scales_its_input(first):
    X, y = images()
    return check(cnn(first), data=split((X * 255).byte(), y))


@correct()
def pretrained():
    model, data = mlp(), split(*blobs())
    Trainer(model, F.cross_entropy, lr=0.03, preflight=False, progress=False).fit(data[0], epochs=10)
    return check(model, data=data)


@correct()
def gan():
    def judge(scores, label):
        return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))

    def fake(model, batch):
        return model["g"](torch.randn(len(batch[0]), 6))

    model = nn.ModuleDict({"g": mlp(outputs=6), "d": mlp(outputs=1)})
    d = Phase(
        lambda m, b: judge(m["d"](b[0]), 1) + judge(m["d"](fake(m, b).detach()), 0), Adam(model["d"].parameters())
    )
    return check(
        model,
        phases={"d": d, "g": Phase(lambda m, b: judge(m["d"](fake(m, b)), 1), Adam(model["g"].parameters()), every=2)},
    )


@correct()
def stream():
    return check(data=[iter(loader(*blobs())), loader(*blobs())], epochs=1)


@correct("inputs", "targets")
def masked_gaps(where):
    X, y = line()
    (X if where == "inputs" else y)[::7, 0] = math.nan
    model = nn.Sequential(Then(torch.nan_to_num), mlp(outputs=1))
    return check(model, lambda out, y: F.mse_loss(out[~y.isnan()], y[~y.isnan()]), split(X, y))


@correct("loss", "sampler")
def imbalance_that_is_handled(by):
    X, y = blobs()[0], (torch.arange(320) % 40 == 0).long()
    weights = 1 / y.bincount()
    sampler = td.WeightedRandomSampler(weights[y], 320) if by == "sampler" else None
    return check(
        mlp(outputs=2), nn.CrossEntropyLoss(weights if by == "loss" else None), [loader(X, y, sampler=sampler)]
    )


@correct(lambda X: (X[:, 0] > 0).long(), lambda X: X[:, :3].argmax(1))
def easy_problem(rule):
    X = torch.randn(320, 6)
    return check(data=split(X, rule(X)))


@correct()
def few_possible_rows():
    X = torch.randint(2, (320, 6)).float()
    return check(data=split(X, X.sum(1).long() % 2))


@correct()
def labels_mapped_in_the_step():
    X, y = blobs()
    return check(step=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1] - 1), data=split(X, y + 1))


@correct()
def counts_as_targets():
    X, _ = blobs()
    return check(
        mlp(nn.Softplus(), outputs=1),
        lambda out, y: F.mse_loss(out[:, 0], y.float()),
        split(X, torch.poisson(X[:, 0].abs() * 3).long()),
    )


@correct()
def quantile_regression():
    def loss(out, y):
        errors, levels = y - out, torch.tensor([0.1, 0.5, 0.9])
        return torch.maximum(levels * errors, (levels - 1) * errors).mean()

    return check(loss=loss, data=split(*line()))


@correct()
def learned_scale_after_tanh():
    X, y = line()
    model = Net(
        lambda self, x: self.net(x) * self.scale, net=mlp(nn.Tanh(), outputs=1), scale=nn.Parameter(torch.ones(1))
    )
    return check(model, F.mse_loss, split(X, 3 * y))


@correct()
def experts():
    def forward(self, x):
        weights, chosen = self.router(x).softmax(1).max(1)
        return torch.stack([self.experts[index](row) for row, index in zip(x, chosen)]) * weights[:, None]

    return check(Net(forward, router=nn.Linear(6, 12), experts=nn.ModuleList(nn.Linear(6, 3) for _ in range(12))))


@correct("given", "held", "edges")
def one_graph(how):
    (X, y), links = blobs(40), (torch.rand(40, 40) < 0.1) / 4 + torch.eye(40)
    if how == "edges":
        model = Net(lambda self, x, edges: self.net(x.index_add(0, edges[0], x[edges[1]] / 4)), net=mlp())
        return check(model, data=[[(X, links.nonzero().T, y)]])
    model = Net(lambda self, x, given=None: self.net((links if given is None else given) @ x), net=mlp())
    return check(model, data=[[(X, links, y) if how == "given" else (X, y)]])


@correct()
def sparse_embeddings():
    model = nn.Sequential(nn.EmbeddingBag(20, 3, sparse=True))
    return check(model, optimizer=torch.optim.SparseAdam, data=split(text(), torch.randint(3, (320,))))


@correct()
def lazy_layers():
    return check(nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(3)))


@correct()
def gradients_of_the_input():
    def step(model, batch):
        with torch.enable_grad():
            x = batch[0].requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            return (slope - x.cos()).square().mean() + model(torch.zeros(1, 6)).square().mean()

    return check(mlp(nn.Tanh(), outputs=1), step=step)


@correct()
def unfrozen_by_a_callback():
    class Unfreeze(Callback):
        def on_epoch_begin(self, state):
            state.model[0].requires_grad_(state.epoch > 1)

    return check(nn.Sequential(mlp(outputs=6).requires_grad_(False), mlp()), callbacks=[Unfreeze()])


@correct()
def checkpointed_activations():
    checkpoint = partial(torch.utils.checkpoint.checkpoint, use_reentrant=True)
    return check(Net(lambda self, x: checkpoint(self.net, self.first(x)), first=nn.Linear(6, 6), net=mlp()))


@correct(False, True)
def hugging_face(is_causal):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 20,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    tokens = text()
    if is_causal:
        model, labels = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)), tokens
    else:
        model, labels = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)), tokens[:, 0] % 2
    columns = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}
    return check(model, None, [batches(columns)])


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def problems(report):
    assert not [result for result in report if result.details.get("crashed")]
    return [result.name for result in report.problems]


@pytest.mark.parametrize("name", BUGGY)
def test_the_right_check_fires_on_the_mistake_alone(name):
    expected, program = BUGGY[name]
    report = program(True)
    assert problems(report) == [expected], report.details()
    assert not problems(report := program(False)), report


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_program_raises_nothing(name):
    assert not problems(report := CORRECT[name]()), report
