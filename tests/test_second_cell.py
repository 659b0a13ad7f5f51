"""The cell after the first fit does what it says."""

import gc

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, batches, learned, loader, make_trainer, numbers, seed_everything
from torch import nn

from nbtrain import Callback, CheckpointError, ConfigError, EarlyStopping, TrainingError, one_cycle
from nbtrain.checkpoint import LIMITS
from nbtrain.testing import same_weights, toy_model


def test_a_second_fit_trains_and_says_where_it_starts(capsys):
    trainer = make_trainer(progress="text")
    trainer.fit(batches(), batches(seed=1), epochs=2)
    before = trainer.model[0].weight.clone()
    run = trainer.fit(epochs=2)
    assert run.history["epoch"] == [3, 4] and not torch.equal(trainer.model[0].weight, before)
    assert "continuing from epoch 2" in capsys.readouterr().out and run.parent is trainer.runs[0]


@pytest.mark.parametrize("in_folder", [False, True])
def test_a_new_rate_is_used_and_recorded_after_a_restore(tmp_path, in_folder):
    trainer = make_trainer(lr=0.01, dir=tmp_path if in_folder else None)
    base = trainer.fit(batches(), batches(seed=1), epochs=3, schedule=one_cycle())
    run = trainer.fit(epochs=1, lr=0.0005, start=base.best)
    assert run.history["step/lr"] == [0.0005] * 5 and run.settings["lr"] == 0.0005
    assert trainer.fit(epochs=1).history["step/lr"] == [0.0005] * 5
    assert trainer.fit(epochs=1, start=base.best).history["step/lr"] == [0.01] * 5
    assert trainer.optimizer.param_groups[0]["betas"] == (0.9, 0.999)


def test_rates_by_module_are_those_of_parameter_groups():
    model = toy_model()
    groups = [{"params": model[0].parameters(), "lr": 0.001}, {"params": model[1:].parameters()}]
    by_hand = make_trainer(model, F.cross_entropy, torch.optim.AdamW(groups, 0.05, fused=True))
    by_hand.fit(batches(), epochs=2)
    trainer = make_trainer()
    run = trainer.fit(batches(), epochs=2, lr={"0": 0.001, "*": 0.05})
    assert same_weights(trainer.model, model) and run.settings["lr"] == {"0": 0.001, "*": 0.05}


def test_patience_starts_anew():
    class Flat(Callback):
        def on_valid_end(self, state):
            state.log("valid/flat_loss", 1.0)

    trainer = make_trainer(callbacks=[Flat(), EarlyStopping("valid/flat_loss", patience=2)])
    assert [len(trainer.fit(batches(), batches(seed=1), epochs=9).history["epoch"]) for _ in range(2)] == [3, 3]


@pytest.mark.parametrize("options", [{}, {"optimizer": torch.optim.SGD, "optimizer_args": {"momentum": 0.9}}])
def test_an_unfrozen_backbone_trains_and_an_earlier_checkpoint_still_loads(options):
    trainer = make_trainer(**options)
    backbone, head = trainer.model[0].requires_grad_(False), trainer.model[4]
    first = trainer.fit(batches(), batches(seed=1), epochs=1)
    frozen = learned(trainer)
    assert same_weights(backbone, toy_model()[0])

    backbone.requires_grad_(True)
    trainer.fit(epochs=1, lr={"0": 0.01})
    assert not same_weights(backbone, toy_model()[0])
    assert options or [trainer.optimizer.state[part.weight]["step"] for part in (backbone, head)] == [5, 10]

    trainer.restore(first.last)
    assert_same(learned(trainer), frozen)
    trainer.fit(epochs=1)
    assert not same_weights(backbone, toy_model()[0])


def test_a_replaced_head_is_trained():
    trainer = make_trainer()
    trainer.fit(batches(), epochs=1)
    head = trainer.model[4] = nn.Linear(16, 3)
    before = head.weight.clone()
    trainer.fit(epochs=1)
    assert not torch.equal(head.weight, before)


def test_an_old_models_optimizer_is_never_stepped_in_silence():
    old = toy_model()
    with pytest.raises(TrainingError, match="another model"):
        make_trainer(toy_model(), F.cross_entropy, torch.optim.Adam(old.parameters())).fit(batches(), epochs=2)
    assert same_weights(old, toy_model())


def test_the_best_weights_come_with_their_own_optimizer_state():
    trainer = make_trainer(lr=0.2)
    run = trainer.fit(batches(16), batches(seed=1), epochs=50, callbacks=[EarlyStopping(restore_best=True)])
    assert run.best.step < run.last.step
    assert_same(dict(trainer.model.state_dict()), dict(run.best["model"]))
    assert_same(trainer.optimizer.state[trainer.model[4].bias], run.best["optimizers"]["main"]["state"]["4.bias"])


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_same_cell_twice_gives_the_same_and_undoes_a_bad_fit(seed, workers):
    seed_everything(0)
    smooth = make_trainer(seed=seed)
    smooth.fit(loader(num_workers=workers, persistent_workers=bool(workers)), steps=15)

    seed_everything(0)
    trainer = make_trainer(seed=seed)
    base = trainer.fit(loader(num_workers=workers, persistent_workers=bool(workers)), batches(), steps=7)
    trainer.fit(steps=9, lr=5.0)
    runs = [trainer.fit(steps=8, start=base.last) for _ in range(2)]
    assert numbers(runs[0]) == numbers(runs[1]) and runs[1].parent is base
    assert_same(learned(trainer), learned(smooth))


def test_a_checkpoint_of_another_model_changes_nothing():
    other, trainer = make_trainer(nn.Linear(4, 3)).fit(batches(), epochs=1), make_trainer()
    with pytest.raises(ConfigError, match="different model"):
        trainer.restore(other.last)
    assert same_weights(trainer.model, toy_model())


def test_starting_from_a_best_that_does_not_exist_is_an_error():
    trainer = make_trainer()
    run = trainer.fit(batches(), epochs=1)
    with pytest.raises(ConfigError, match="without validation"):
        trainer.restore(run.best)


def test_snapshots_spill_and_are_dropped_and_leave_no_files(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(LIMITS, "memory", 0)
    monkeypatch.setattr(LIMITS, "disk", 0)
    trainer = make_trainer()
    runs = [trainer.fit(batches(), epochs=1) for _ in range(6)]
    expected = learned(trainer)
    trainer.fit(epochs=1, start=runs[-2].last)
    assert_same(learned(trainer), expected)
    with pytest.raises(CheckpointError, match="dropped"):
        trainer.restore(runs[0].last)
    assert len(list(tmp_path.glob("nbtrain-*"))) == 4
    del trainer, runs
    gc.collect()
    assert not list(tmp_path.glob("nbtrain-*"))


def test_a_checkpoint_that_replaces_a_new_trainers_rate_says_so():
    old = make_trainer(lr=0.01).fit(batches(), epochs=1).last
    with pytest.warns(UserWarning, match="lr=0.01 replaces this trainer's 1e-05"):
        make_trainer(lr=1e-5).fit(batches(), steps=1, start=old)
