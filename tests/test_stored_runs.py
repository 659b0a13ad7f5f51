"""Stored runs keep opening. A fixture is never rewritten: a new format version gets one of its own.

python tests/test_stored_runs.py   writes the current version's, if it is missing
"""

import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from crowd import net, rows, sgd_trainer, shards
from forking import on_ranks
from support import PauseAt, batches, loader, make_trainer

from nbtrain import Checkpoints, EarlyStopping, Last, accuracy, load_checkpoint, load_run, one_cycle
from nbtrain.callbacks import EMA
from nbtrain.checkpoint.format import FORMAT_VERSION
from nbtrain.testing import toy_model

pytestmark = pytest.mark.filterwarnings("ignore:Preflight. WARNING random_validation")
FIXTURES = Path(__file__).with_name("fixtures")


def script(folder, strike=None):
    notes, model = {}, toy_model()
    model[3].p = 0  # dropout's masks differ between builds of torch
    options = {"metrics": {"acc": accuracy}, "extra_state": {"notes": notes}, "callbacks": [strike]}
    trainer = make_trainer(model, dir=folder, resume=True, **options)
    notes["fold"] = 3 if strike else None
    trainer.fit(loader(num_workers=1), loader(seed=1), epochs=1, lr=0.05, name="first")
    stopping = EarlyStopping(patience=5, restore_best=True)
    trainer.fit(epochs=2, lr=0.01, schedule=one_cycle(), callbacks=[stopping], name="second")
    return trainer, notes


def test_the_current_version_has_a_fixture():
    assert (FIXTURES / f"format-{FORMAT_VERSION}").is_dir()


@pytest.fixture
def version_1(tmp_path):
    return Path(shutil.copytree(FIXTURES / "format-1", tmp_path / "run"))


def test_version_1_opens_whole(version_1):
    run = load_run(version_1)
    assert (run.name, run.status, run.parent.name, run.parent.status) == ("second", "interrupted", "first", "finished")
    assert (run.settings["epochs"], run.best.step, run.last.step, len(run.history["step/loss"])) == (2, 10, 12, 7)
    assert run.preflight.passed and "valid/acc" in run.summary()
    assert run.history["step/loss"] == load_checkpoint(version_1)["history"]["step/loss"]["values"].tolist()
    for path in version_1.rglob("*.ckpt"):
        toy_model().load_state_dict(torch.load(path, weights_only=True)["model"])


@pytest.mark.filterwarnings("ignore:This fit resumes, but may not be bit-exact. (python|torch|threads) was")
def test_version_1_resumes(version_1, tmp_path):
    (trainer, notes), (fresh, _) = script(version_1), script(tmp_path / "fresh")
    assert notes == {"fold": 3} and trainer.runs[1].history["step"] == [10, 15]
    # Close rather than equal: the fixture may come from another processor, or another torch.
    assert trainer.runs[1].history["step/loss"] == pytest.approx(fresh.runs[1].history["step/loss"][:], rel=1e-2)


def sharded_script(folder, pause=None):
    trainer = sgd_trainer(
        "fsdp", dir=folder, resume=True, callbacks=[EMA(0.9), Checkpoints(keep=Last(1)), PauseAt(pause)]
    )
    with suppress(KeyboardInterrupt):
        return list(trainer.fit(rows(), epochs=2).history["step/loss"])


@pytest.mark.filterwarnings("ignore:This fit resumes")
@shards
def test_version_1_of_two_sharded_ranks_opens_and_resumes(tmp_path):
    stored = Path(shutil.copytree(FIXTURES / "format-1-sharded", tmp_path / "run"))
    net().load_state_dict(load_checkpoint(stored)["model"])
    assert (load_run(stored).last.step, len(load_checkpoint(stored)["ranks"])) == (7, 2)
    resumed, fresh = on_ranks(lambda: [sharded_script(folder) for folder in (stored, tmp_path / "fresh")])[0]
    assert resumed == pytest.approx(fresh, rel=1e-3)


def lean_script(folder, pause=None):
    model = toy_model()
    model[3].p = 0
    model[0].weight.data, model[0].bias.data = (torch.arange(64.0).view(16, 4) % 7 - 3) / 4, torch.zeros(16)
    model[0].requires_grad_(False)
    callbacks = [Checkpoints(frozen=False), EarlyStopping(patience=5, restore_best=True), PauseAt(pause)]
    with suppress(KeyboardInterrupt):
        return make_trainer(model, dir=folder, resume=True, callbacks=callbacks).fit(
            batches(), batches(seed=1), epochs=2
        )


@pytest.mark.filterwarnings("ignore:This fit resumes")
def test_version_2_opens_and_resumes(tmp_path):
    stored = Path(shutil.copytree(FIXTURES / "format-2", tmp_path / "run"))
    last = load_run(stored).last
    assert (last["format_version"], last["step"], list(last["frozen"])) == (2, 7, ["0.weight", "0.bias"])
    resumed, fresh = (lean_script(folder).history["step/loss"] for folder in (stored, tmp_path / "fresh"))
    assert resumed == pytest.approx(fresh[:], rel=1e-2)


if __name__ == "__main__":
    if not (folder := FIXTURES / f"format-{FORMAT_VERSION}").exists():
        lean_script(folder, 7)
    for lock in FIXTURES.glob("*/.nbtrain.lock"):
        lock.unlink()
