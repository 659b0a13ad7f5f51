"""Resuming is exact."""

import gc
import multiprocessing
import random
import shutil
import tempfile
import warnings
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DEVICE,
    Augmented,
    PauseAt,
    assert_same,
    batches,
    learned,
    loader,
    make_trainer,
    numbers,
    seed_everything,
    wait_for_saves,
)
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler, random_split
from torchmetrics.classification import MulticlassAUROC

from nbtrain import (
    Batches,
    Callback,
    Checkpoints,
    ConfigError,
    DebugCallback,
    EarlyStopping,
    Every,
    Hook,
    Lowest,
    TrainingError,
    accuracy,
    cosine,
    load_checkpoint,
    load_run,
    one_cycle,
)
from nbtrain.conditions import NoImprovement
from nbtrain.data.identity import differences, fingerprint
from nbtrain.data.indexed import WorkerFeed
from nbtrain.metrics import WholeSet
from nbtrain.testing import toy_data, toy_model

pytestmark = pytest.mark.filterwarnings(
    "error:.*(resum|bit-exact)", "ignore:This DataLoader will create", "ignore:Preflight. WARNING random_validation"
)


class OwnNoise(Augmented):
    def __init__(self, rows):
        super().__init__(rows)
        self.noise = np.random.default_rng(1)

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + self.noise.normal(), label


class InPlaceSampler:
    """Shuffles last epoch's order again, and counts epochs."""

    def __init__(self, rows):
        self.order, self.passes = list(range(rows)), 0

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.order)
        return iter(self.order)


class Stream(IterableDataset):
    def __iter__(self):
        data = Augmented(36)
        return (data[index] for index in torch.randperm(len(data)))


def training_data(kind, workers, persistent):
    options = {"batch_size": 8, "num_workers": workers, "persistent_workers": persistent and workers > 0}
    return {
        "shuffled": lambda: DataLoader(Augmented(44), shuffle=True, **options),
        "generator": lambda: DataLoader(
            Augmented(), shuffle=True, generator=torch.Generator().manual_seed(1), **options
        ),
        "weighted": lambda: DataLoader(Augmented(), sampler=WeightedRandomSampler(torch.arange(40.0), 56), **options),
        "own noise": lambda: DataLoader(OwnNoise(44), shuffle=True, drop_last=True, **options),
        "own sampler": lambda: DataLoader(Augmented(), sampler=InPlaceSampler(40), **options),
        "stream": lambda: DataLoader(Stream(), batch_size=8, num_workers=workers),
        "batches": lambda: batches(44),
        "list": lambda: list(batches(44, shuffle=False)),
    }[kind]()


class Counter(Callback):
    """Resets itself as a fit begins, and draws random numbers."""

    def on_train_begin(self, state):
        self.total = 0.0

    def on_epoch_begin(self, state):
        self.total += random.random()

    def on_valid_end(self, state):
        state.log("total", self.total)

    def on_epoch_end(self, state):
        self.total += 1

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def hits(targets, classes):
    return (targets == classes).mean()


@settings(max_examples=40 if DEVICE == "cpu" else 8, derandomize=True, deadline=None, database=None)
@given(
    kind=st.sampled_from(
        ["shuffled", "generator", "weighted", "own noise", "own sampler", "stream", "batches", "list"]
    ),
    workers=st.sampled_from([0, 0, 1, 2, 3]),
    persistent=st.booleans(),
    accumulate=st.sampled_from([1, 1, 2]),
    schedule=st.sampled_from([None, one_cycle(), cosine(warmup=3)]),
    valid_every=st.sampled_from([None, 4]),
    stops=st.lists(st.integers(0, 13), min_size=1, max_size=2, unique=True).map(sorted),
    hook=st.sampled_from(["on_batch_end", "on_batch_begin", "after_backward", "on_valid_end", "on_epoch_end"]),
    how=st.sampled_from(["pause", "pause in a folder", "new process", "error"]),
)
def test_any_stop_resumes_exactly(kind, workers, persistent, accumulate, schedule, valid_every, stops, hook, how):
    def begin(strikes=(), **options):
        metrics = {"acc": accuracy, "auc": MulticlassAUROC(3), "hits": WholeSet(hits)}
        callbacks = [Counter(), EarlyStopping(patience=2, restore_best=True), *strikes]
        trainer = make_trainer(
            metrics=metrics, accumulate=accumulate, lr=0.1, callbacks=callbacks, preflight=False, **options
        )
        valid = loader(16, seed=1, num_workers=int(persistent), persistent_workers=persistent)
        arguments = {"steps": 14, "schedule": schedule, "valid_every": valid_every and Every(steps=valid_every)}
        return trainer, lambda: trainer.fit(training_data(kind, workers, persistent), valid, **arguments)

    smooth, fit = begin()
    expected = fit()
    strikes = [PauseAt(step, hook, OSError if how == "error" else KeyboardInterrupt) for step in stops]
    with tempfile.TemporaryDirectory() as folder:
        options = {} if how == "pause" else {"dir": folder, "resume": True}
        trainer, fit = begin(strikes, **options)
        for attempt in range(len(stops) + 1):
            try:
                run = fit()
                break
            except (KeyboardInterrupt, TrainingError):
                seed_everything(attempt + 100)
                trainer, fit = (trainer, trainer.resume) if how.startswith("pause") else begin(strikes, **options)
        assert_same(learned(trainer), learned(smooth))
        assert numbers(run) == numbers(expected) and (run.status, run.reason) == (expected.status, expected.reason)
        assert_same(run.best["model"], expected.best["model"])
        assert len(trainer.runs) == 1 and (how == "pause" or numbers(load_run(folder)) == numbers(expected))


def paused(folder, make_data, step, options=(), **arguments):
    with pytest.raises(KeyboardInterrupt):
        make_trainer(dir=folder, **dict(options)).fit(*make_data(), callbacks=[PauseAt(step)], **arguments)


class Logged(Augmented):
    def __init__(self, file):
        super().__init__()
        self.file = file

    def __getitem__(self, index):
        with self.file.open("a") as file:
            print(index, file=file)
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_samples_are_not_loaded_again(tmp_path, workers):
    log = tmp_path / "loaded.txt"
    paused(tmp_path, lambda: [DataLoader(Logged(log), 4, num_workers=workers)], 7, epochs=1)
    log.unlink()
    make_trainer(dir=tmp_path, resume=True).fit(DataLoader(Logged(log), 4, num_workers=workers), epochs=1)
    assert sorted(map(int, log.read_text().split())) == list(range(28, 40))


def test_an_interrupt_gives_up_a_validation_and_it_decides_nothing():
    class InValidation(Callback):
        armed = True

        def on_batch_begin(self, state, batch):
            if self.armed and not state.training and state.epoch == 2:
                self.armed = False
                raise KeyboardInterrupt

    expected, trainer = make_trainer().fit(loader(), loader(seed=1), epochs=3), make_trainer(callbacks=[InValidation()])
    with pytest.raises(KeyboardInterrupt) as caught:
        trainer.fit(loader(), loader(seed=1), epochs=3)
    assert caught.value.run.history["step"] == [5] and caught.value.run.best.step == 5
    assert numbers(trainer.resume()) == numbers(expected)


def notebook(folder, strike=None, epochs=2, **options):
    """Train the head, unfreeze, train all, and branch off from the best."""
    trainer = make_trainer(dir=folder, resume=True, callbacks=[strike], **options)
    trainer.model[0].requires_grad_(False)
    trainer.fit(loader(), loader(seed=1), steps=7, lr=0.05, schedule=one_cycle())
    trainer.model[0].requires_grad_(True)
    second = trainer.fit(steps=6, lr={"0": 0.001, "*": 0.2})
    trainer.fit(epochs=epochs, start=second.best, schedule=cosine())
    return trainer


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("step", [3, 7, 9, 13, 18])
def test_run_all_again_with_several_fits(tmp_path, step, seed):
    seed_everything(1)
    expected = notebook(tmp_path / "smooth", seed=seed)
    seed_everything(1)
    with pytest.raises(KeyboardInterrupt):
        notebook(tmp_path / "bumpy", PauseAt(step), seed=seed)
    for _ in range(2):  # the second time, all has ended
        trainer = notebook(tmp_path / "bumpy", seed=seed)
        assert_same(learned(trainer), learned(expected))
        assert [numbers(run) for run in trainer.runs] == [numbers(run) for run in expected.runs]
    assert load_run(tmp_path / "bumpy").parent.parent.name == trainer.runs[-1].parent.parent.name == "fit-1"


def test_an_ended_fit_is_not_trained_again(tmp_path):
    first = make_trainer(dir=tmp_path, lr=0.1).fit(batches(16), batches(seed=1), epochs=99, callbacks=[EarlyStopping()])
    trainer = make_trainer(dir=tmp_path, lr=0.1, resume=True, callbacks=[PauseAt(0, "on_batch_begin", AssertionError)])
    run = trainer.fit(batches(16), batches(seed=1), epochs=99, callbacks=[EarlyStopping()])
    assert (run.status, run.reason, run.history, run.best) == ("stopped", first.reason, first.history, first.best)


def test_running_the_paused_cell_again_finishes_it(tmp_path):
    expected, trainer = make_trainer(), make_trainer(dir=tmp_path, resume=True, callbacks=[PauseAt(7)])
    expected.fit(loader(), epochs=3)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(loader(), epochs=3)
    trainer.fit(loader(), epochs=3)
    assert len(trainer.runs) == 1
    assert_same(learned(trainer), learned(expected))


def test_a_larger_budget_extends_the_last_fit_only(tmp_path):
    notebook(tmp_path)
    with pytest.warns(UserWarning, match="schedule now spans 4 epochs"):
        run = notebook(tmp_path, epochs=4).runs[-1]
    assert len(run.history["step/lr"]) == 20 and run.history["step/lr"][10] == pytest.approx(0.1)
    with pytest.raises(ConfigError, match="epochs was 4, is now 3"):
        notebook(tmp_path, epochs=3)
    trainer = make_trainer(dir=tmp_path, resume=True)
    trainer.model[0].requires_grad_(False)
    with pytest.raises(ConfigError, match="Only the last fit"):
        trainer.fit(loader(), loader(seed=1), steps=70, lr=0.05, schedule=one_cycle())


def split(seed):
    parts = random_split(TensorDataset(*toy_data()), [64, 32], torch.Generator().manual_seed(seed))
    return [DataLoader(part, 8) for part in parts]


def other_dropout():
    model = toy_model()
    model[3].p = 0.5
    return model


@pytest.mark.parametrize(
    "words, options, arguments",
    [
        ("lr was 0.001, is now 0.01", {"lr": 0.01}, {}),
        ("weight_decay was 0.01, is now 0.1", {"optimizer_args": {"weight_decay": 0.1}}, {}),
        ("optimizer", {"optimizer": torch.optim.SGD}, {}),
        ("label_smoothing=0.1", {"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}, {}),
        ("seed was 0, is now 1", {"seed": 1}, {}),
        ("accumulate was 1", {"accumulate": 2}, {}),
        ("different model", {"model": nn.Linear(4, 3)}, {}),
        ("p=0.5", {"model": other_dropout()}, {}),
        ("schedule was None", {}, {"schedule": one_cycle()}),
        ("EarlyStopping", {}, {"callbacks": [EarlyStopping()]}),
        ("training data: it holds other samples", {}, {"train": split(1)[0]}),
        ("validation data: it holds other samples", {}, {"valid": split(1)[1]}),
        ("validates was True", {}, {"valid": None}),
        ("batch_size was 8, is now 4", {}, {"train": DataLoader(split(0)[0].dataset, 4)}),
    ],
)
def test_another_fit_is_refused_with_the_difference(tmp_path, words, options, arguments):
    paused(tmp_path, lambda: split(0), 10, epochs=2)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    trainer = make_trainer(dir=tmp_path, resume=True, **options)
    before = learned(trainer)
    with pytest.raises(ConfigError, match=words):
        trainer.fit(**{**dict(zip(["train", "valid"], split(0))), "epochs": 2, **arguments})
    assert_same(learned(trainer), before)
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def test_other_arrays_in_a_data_set_of_ones_own_are_noticed(tmp_path):
    paused(tmp_path, lambda: [loader(seed=0)], 3, epochs=2)
    with pytest.raises(ConfigError, match="other samples"):
        make_trainer(dir=tmp_path, resume=True).fit(loader(seed=1), epochs=2)


def test_where_it_cannot_be_exact_it_says_so_before_training(tmp_path):
    class AfterTheWarning(Callback):
        def on_batch_begin(self, state, batch):
            assert said

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        make_trainer(dir=tmp_path / "a", callbacks=[AfterTheWarning()]).fit(iter(batches()), steps=2)
        assert any("one-shot" in str(warning.message) for warning in said)
        paused(tmp_path / "b", lambda: [loader(num_workers=2)], 2, epochs=2)
        said.clear()
        run = make_trainer(dir=tmp_path / "b", resume=True, callbacks=[AfterTheWarning()]).fit(loader(), epochs=2)
    assert "workers was 2, is now 0" in str(said[0].message) and len(run.history["step/loss"]) == 10


def test_a_stream_that_does_not_repeat_itself_is_noticed(tmp_path):
    class Entropy:
        def __iter__(self):
            return iter(Batches(*toy_data(40, seed=random.SystemRandom().getrandbits(32)), batch_size=8))

    paused(tmp_path, lambda: [Entropy()], 2, epochs=1)
    with pytest.warns(UserWarning, match="did not give the same batches"):
        make_trainer(dir=tmp_path, resume=True).fit(Entropy(), epochs=1)


def test_a_loader_with_its_own_state_keeps_its_mechanism(tmp_path):
    class Bookmarked:
        def __init__(self):
            self.position, self.served = 0, []

        def __iter__(self):
            while self.position < 5:
                self.served.append(self.position)
                self.position += 1
                yield toy_data(8, seed=self.position)
            self.position = 0

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    expected, data = make_trainer().fit(Bookmarked(), epochs=2), Bookmarked()
    paused(tmp_path, lambda: [Bookmarked()], 7, epochs=2)
    assert numbers(make_trainer(dir=tmp_path, resume=True).fit(data, epochs=2)) == numbers(expected)
    assert data.served == [2, 3, 4]


def test_hooks_extra_state_frozen_flags_and_outside_parameters_come_back(tmp_path):
    class Thaw(Callback):
        def on_train_begin(self, state):
            state.model[0].requires_grad_(False)

        def on_epoch_begin(self, state):
            state.model[0].requires_grad_(state.epoch > 1)

    def script(folder, strike=None):
        model, scale, seen = toy_model(), nn.Parameter(torch.ones((), device=DEVICE)), {"records": [], "stalls": []}
        hooks = [
            Hook(Lowest("step/loss") & Every(steps=2), lambda state: seen["records"].append(state.step)),
            Hook(NoImprovement("step/loss", 3), lambda state: seen["stalls"].append(state.step)),
        ]
        trainer = make_trainer(
            model,
            lambda outputs, targets: F.cross_entropy(outputs * scale, targets),
            torch.optim.Adam([*model.parameters(), scale], 0.05),
            callbacks=[Thaw(), hooks, Checkpoints(Every(steps=3)), strike],
            extra_state={"seen": seen},
            precision="fp16",
            dir=folder,
            resume=True,
        )
        trainer.fit(batches(), epochs=4)
        return learned(trainer), scale.detach(), seen

    expected = script(tmp_path / "smooth")
    with pytest.raises(KeyboardInterrupt):
        script(tmp_path / "bumpy", PauseAt(8))
    assert_same(script(tmp_path / "bumpy"), expected)
    assert expected[2]["records"] and load_checkpoint(tmp_path / "bumpy")["extra_state"]["seen"] == expected[2]


def test_run_all_after_moving_on_from_a_paused_fit(tmp_path):
    first = make_trainer(dir=tmp_path, resume=True)
    with pytest.raises(KeyboardInterrupt):
        first.fit(batches(), batches(seed=1), epochs=5, callbacks=[PauseAt(9)])
    first.fit(epochs=1, lr=1e-4)

    again = make_trainer(dir=tmp_path, resume=True)
    assert again.fit(batches(), batches(seed=1), epochs=5).last.step == 9
    again.fit(epochs=1, lr=1e-4)
    assert_same(learned(again), learned(first))


NOISE = np.random.default_rng(0)


class Cached(Augmented):
    def __init__(self):
        super().__init__()
        self.cache = [None] * len(self)

    def __getitem__(self, index):
        self.cache[index] = self.inputs[index]
        return self.cache[index] + NOISE.normal(), self.labels[index]


class Centred(nn.Module):
    def __init__(self, beta):
        super().__init__()
        self.beta = beta
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, outputs, targets):
        self.centre = 0.9 * self.centre + 0.1 * outputs.detach().mean(0)
        return F.cross_entropy(outputs - self.beta * self.centre, targets)


class Anneal(Callback):
    def on_epoch_begin(self, state):
        state.loss_fn.beta = state.epoch / 4


@pytest.mark.parametrize("step", [3, 7, 10])
def test_objects_that_training_changes_neither_spoil_nor_block_a_resume(tmp_path, step):
    def script(folder, strike=None, valid=None):
        NOISE.bit_generator.state = np.random.default_rng(0).bit_generator.state
        model = nn.Sequential(nn.LazyLinear(8), nn.Dropout(0.1), nn.LazyLinear(3))
        trainer = make_trainer(model, Centred(0.0), callbacks=[Anneal(), strike], dir=folder, resume=True)
        trainer.fit(DataLoader(Cached(), 8, shuffle=True), valid, epochs=1)
        trainer.fit(epochs=2)
        return learned(trainer)

    with pytest.raises(KeyboardInterrupt):
        script(tmp_path / "bumpy", PauseAt(step))
    assert_same(script(tmp_path / "bumpy"), script(tmp_path / "smooth", valid=batches(seed=1)))


def test_a_scheduler_instance_is_stretched_with_the_budget(tmp_path):
    def rates(epochs):
        trainer = make_trainer(dir=tmp_path, resume=True)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(trainer.optimizer, 5 * epochs)
        return trainer.fit(batches(), epochs=epochs, schedule=scheduler).history["step/lr"]

    rates(2)
    with pytest.warns(UserWarning, match="schedule now spans"):
        assert rates(4)[10:] == pytest.approx([(1 + np.cos(np.pi * step / 20)) / 2000 for step in range(10, 20)])


def test_an_ended_fit_is_not_passed_off_for_another(tmp_path):
    def fit(peak=0.1, loss=lambda outputs, targets: F.cross_entropy(outputs, targets), start=0):
        start = make_trainer(toy_model(start)).fit(batches(), steps=1).last
        trainer = make_trainer(loss=loss, dir=tmp_path, resume=True)
        cycle = torch.optim.lr_scheduler.OneCycleLR
        return trainer.fit(
            batches(), steps=5, schedule=lambda optimizer, total: cycle(optimizer, peak, total), start=start
        )

    fit()
    with pytest.raises(ConfigError, match="max_lr was 0.1"):
        fit(peak=0.01)
    with pytest.raises(ConfigError, match="start was"):
        fit(start=1)
    with pytest.warns(UserWarning, match="the code of loss has changed"):
        fit(loss=lambda outputs, targets: F.multi_margin_loss(outputs, targets))


def test_a_stop_at_an_epochs_end_is_in_that_epochs_checkpoint(tmp_path):
    class Enough(Callback):
        def on_epoch_end(self, state):
            return state.epoch == 2

        def on_train_end(self, state):
            wait_for_saves()
            shutil.copytree(tmp_path / "run", tmp_path / "killed", dirs_exist_ok=True)

    make_trainer(dir=tmp_path / "run", callbacks=[Enough()]).fit(batches(), epochs=5)
    assert make_trainer(dir=tmp_path / "killed", resume=True).fit(batches(), epochs=5).history["epoch"] == [1, 2]


def test_a_second_cell_that_is_run_twice_is_one_stored_fit(tmp_path):
    def cells(repeats):
        trainer = make_trainer(dir=tmp_path, resume=True)
        base = trainer.fit(batches(), batches(seed=1), epochs=2)
        for _ in range(repeats):
            trainer.fit(epochs=1, lr=1e-4, start=base.best)
        trainer.fit(epochs=2)
        assert len(trainer.runs) == 3
        return learned(trainer)

    assert_same(cells(2), cells(1))


def test_an_extended_fit_still_restores_its_best(tmp_path):
    def fit(epochs):
        trainer = make_trainer(dir=tmp_path, resume=True, lr=0.3, preflight=False)
        stopping = EarlyStopping(patience=99, restore_best=True)
        run = trainer.fit(batches(16), batches(seed=1), epochs=epochs, callbacks=[stopping])
        assert trainer.evaluate(batches(seed=1, shuffle=False))["loss"] == pytest.approx(min(run.history["valid/loss"]))

    fit(10)
    with pytest.warns(UserWarning, match="from the best weights"):
        fit(20)


def test_a_generator_that_has_raised_does_not_pass_for_finished():
    def failing():
        yield from list(batches())[:3]
        raise OSError

    trainer = make_trainer()
    with pytest.raises(TrainingError, match="OSError"):
        trainer.fit(failing(), epochs=1)
    with pytest.raises(ConfigError, match="a new one"):
        trainer.resume()


class Holder:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(())


@pytest.mark.parametrize(
    "row",
    [lambda root, n: f"{root}/patient{n}/scan.nii", lambda root, n: SimpleNamespace(file=Path(root, f"{n}.png"))],
)
def test_a_fingerprint_tells_a_redrawn_split_from_moved_data(row):
    def taken(root, first):
        return fingerprint(Holder([row(root, number) for number in range(first, first + 40)]))

    assert differences(taken("/a", 0), taken("/a", 1)) and not differences(taken("/a", 0), taken("/b/c", 0))


@pytest.mark.parametrize("own_numbers", [False, True])
def test_set_epoch_is_called_unless_a_callback_does(tmp_path, own_numbers):
    def script(folder, strike=None):
        sampler = torch.utils.data.DistributedSampler(Augmented(), num_replicas=1, rank=0)
        seen = []
        callbacks = [strike, DebugCallback("on_epoch_end", lambda state: seen.append(sampler.epoch))]
        if own_numbers:
            callbacks.append(DebugCallback("on_epoch_begin", lambda state: sampler.set_epoch(100 + state.epoch)))
        trainer = make_trainer(dir=folder, resume=True, callbacks=callbacks)
        trainer.fit(DataLoader(sampler.dataset, 8, sampler=sampler), epochs=3)
        return learned(trainer), seen

    expected, seen = script(tmp_path / "smooth")
    with pytest.raises(KeyboardInterrupt):
        script(tmp_path / "bumpy", PauseAt(7))
    assert_same(script(tmp_path / "bumpy")[0], expected)
    assert seen == ([101, 102, 103] if own_numbers else [0, 1, 2])


@pytest.mark.parametrize("hook", ["on_batch_end", "on_valid_end", "on_epoch_end"])
@pytest.mark.parametrize("in_folder", [False, True])
def test_a_second_interrupt_in_a_hook_resumes_from_an_earlier_save_or_warns(tmp_path, hook, in_folder):
    def twice(state):
        if state.step == 10 and not trainer.runs:
            state.interrupted = True
            raise KeyboardInterrupt

    expected = make_trainer(callbacks=[Counter()]).fit(batches(), batches(seed=1), epochs=3)
    trainer = make_trainer(callbacks=[DebugCallback(hook, twice), Counter()], dir=tmp_path if in_folder else None)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(batches(), batches(seed=1), epochs=3)
    if in_folder:
        assert numbers(trainer.resume()) == numbers(expected)
    else:
        with pytest.warns(UserWarning, match="cut off"):
            trainer.resume()


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_dropped_in_mid_epoch_end_without_being_waited_out(persistent, monkeypatch):
    terminated = []
    monkeypatch.setattr(BaseProcess, "terminate", lambda worker: terminated.append(worker) or worker.kill())
    feed = WorkerFeed(loader(num_workers=1, persistent_workers=persistent))
    before = set(multiprocessing.active_children())
    feed.begin(1)
    feed.take(1)
    (worker,) = set(multiprocessing.active_children()) - before
    del feed
    gc.collect()
    assert not terminated and not worker.is_alive()
