"""It is your loop, and looking changes nothing."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Augmented, assert_same, batches, learned, loader, make_trainer, seed_everything, streams
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, WeightedRandomSampler

from nbtrain import Callback, Every, accuracy, one_cycle
from nbtrain.testing import same_weights, toy_data, toy_model

# The validation data here is random on purpose: it must not disturb the training.
pytestmark = pytest.mark.filterwarnings("ignore:Preflight. WARNING random_validation")


class Stream(IterableDataset):
    def __iter__(self):
        data = Augmented()
        return (data[index] for index in torch.randperm(len(data)))


class EagerSampler:
    """Draws when `iter` is called, and again for each batch."""

    def __len__(self):
        return 4

    def __iter__(self):
        offset = int(torch.randint(8, ()))
        return ((torch.randint(32, (8,)) + offset).tolist() for _ in range(4))


def generator():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "augmented": loader,
    "batches": batches,
    "list": lambda: list(batches(shuffle=False)),
    "tensors": lambda: DataLoader(Subset(TensorDataset(*toy_data()), range(5, 50)), 8, shuffle=True),
    "own generator": lambda: loader(generator=generator()),
    "drop last": lambda: loader(43, drop_last=True),
    "weighted": lambda: loader(shuffle=False, sampler=WeightedRandomSampler(torch.arange(40.0), 32)),
    "eager sampler": lambda: DataLoader(Augmented(), batch_sampler=EagerSampler()),
    "eager sampler, workers": lambda: DataLoader(Augmented(), batch_sampler=EagerSampler(), num_workers=1),
    "unbatched": lambda: DataLoader(list(batches(shuffle=False)), batch_size=None, shuffle=True),
    "workers": lambda: loader(num_workers=2),
    "persistent": lambda: loader(num_workers=2, persistent_workers=True, generator=generator()),
    "stream": lambda: DataLoader(Stream(), 8),
    "stream, workers": lambda: DataLoader(Stream(), 8, num_workers=2),
}


def plain_loop(data, epochs, clip=None, schedule=None, dtype=None):
    model = toy_model().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = schedule(optimizer, epochs * len(data)) if schedule else None
    scaler = torch.amp.GradScaler(DEVICE, enabled=dtype == torch.float16)
    seed_everything(0)
    for _ in range(epochs):
        for inputs, labels in data:
            with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
                loss = F.cross_entropy(model(inputs.to(DEVICE)), labels.to(DEVICE))
            scaler.scale(loss).backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if scheduler:
                scheduler.step()
    return model


def with_adam(**options):
    model = toy_model()
    return make_trainer(model, F.cross_entropy, torch.optim.Adam(model.parameters(), 0.01), **options)


@pytest.mark.parametrize("kind", LOADERS)
def test_weights_are_the_plain_loops_in_one_fit_or_two(kind):
    expected = plain_loop(LOADERS[kind](), epochs=4)
    after = streams()
    once, twice = with_adam(metrics={"acc": accuracy}), with_adam()
    once.fit(LOADERS[kind](), loader(seed=1), epochs=4)
    assert same_weights(once.model, expected)
    assert_same(streams(), after)

    twice.fit(LOADERS[kind](), epochs=2)
    seed_everything(99)
    twice.fit(epochs=2)
    assert same_weights(twice.model, expected)


@pytest.mark.parametrize("kind", LOADERS)
def test_fits_in_steps_carry_on_in_mid_epoch(kind):
    once, thrice = with_adam(), with_adam()
    once.fit(LOADERS[kind](), steps=13)
    thrice.fit(LOADERS[kind](), steps=3)
    thrice.fit(steps=7)
    thrice.fit(steps=3)
    assert_same(learned(thrice), learned(once))


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("precision, dtype", [("fp32", None), ("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_clipping_schedules_and_precision_are_the_plain_loops(precision, dtype):
    expected = plain_loop(loader(), 3, clip=0.5, schedule=one_cycle(), dtype=dtype)
    trainer = with_adam(clip=0.5, precision=precision)
    trainer.fit(loader(), epochs=3, schedule=one_cycle())
    assert_same(list(trainer.model.parameters()), list(expected.parameters()))


class Sampler(Callback):
    def on_valid_end(self, state):
        state.model(torch.randn(4, 4, device=DEVICE))


@pytest.mark.parametrize(
    "valid_every", [Every(steps=1), Every(steps=3), Every(epochs=2), Every(minutes=1e-9)], ids=repr
)
def test_validating_more_often_gives_the_same_weights(valid_every):
    shared = generator()
    expected = plain_loop(loader(generator=generator()), epochs=3)
    trainer = with_adam(callbacks=[Sampler()])
    trainer.fit(loader(generator=shared), loader(seed=1, generator=shared), epochs=3, valid_every=valid_every)
    assert same_weights(trainer.model, expected)


class Unruly(nn.Module):
    """Counts, draws and keeps its own generator, whatever its mode."""

    def __init__(self):
        super().__init__()
        self.body, self.generator = toy_model(), generator()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls = self.calls + 1
        return self.body(inputs + torch.rand((), generator=self.generator) + torch.rand(()))


@pytest.mark.filterwarnings("ignore:This data is shuffled")
@pytest.mark.parametrize("look", ["evaluate", "predict"])
def test_evaluate_and_predict_leave_everything(look):
    model, data = Unruly(), loader(generator=generator())
    trainer = make_trainer(model, metrics={"acc": accuracy})
    trainer.fit(data, steps=3)
    model.body[3].eval()
    model(torch.randn(4, 4, device=DEVICE)).sum().backward()

    def everything():
        gradients = [parameter.grad.clone() for parameter in model.parameters()]
        modes = [module.training for module in model.modules()]
        return learned(trainer), gradients, modes, streams(), data.generator.get_state(), model.generator.get_state()

    before = everything()
    getattr(trainer, look)(data)
    assert_same(everything(), before)


def test_evaluating_from_a_callback_changes_nothing():
    class Peek(Callback):
        def after_backward(self, state):
            trainer.evaluate(data)

    data, trainer = loader(), with_adam(callbacks=[Peek()])
    trainer.fit(data, epochs=2)
    assert same_weights(trainer.model, plain_loop(loader(), epochs=2))


def test_global_defaults_and_the_working_folder_are_left_alone(tmp_path, monkeypatch):
    def defaults():
        flags = torch.is_grad_enabled(), torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
        return torch.get_default_dtype(), torch.get_num_threads(), torch.get_float32_matmul_precision(), flags

    monkeypatch.chdir(tmp_path)
    before = defaults()
    make_trainer(precision="bf16").fit(batches(), batches(seed=1), epochs=1)
    assert defaults() == before and not list(tmp_path.iterdir())
