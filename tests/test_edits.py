"""With resume=True, an edit never passes for the stored program, and an unchanged program is never doubted."""

import argparse
import json
import shutil
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from support import PauseAt, batches, make_trainer, seed_everything

from nbtrain import ConfigError, compare, load_run
from nbtrain.callbacks import Mixup
from nbtrain.testing import toy_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PROGRAM = """
import argparse, functools, time, uuid, numpy as np, torch, torch.nn.functional as F
from torch import nn
from nbtrain import Callback, Trainer
from nbtrain.testing import toy_data
BETA, API_TOKEN, LOG_EVERY = 0.0, "hunter", 100
config = {"smoothing": 0.0, "started": time.time(), "name": uuid.uuid4().hex, "out": str(FOLDER)}
args = argparse.Namespace(noise=0.0, verbose=False)
CLASS_WEIGHTS = torch.tensor([1.0, 1.0, 1.0])
class Net(nn.Module):
    def __init__(self, act=F.relu):
        super().__init__()
        self.backbone, self.act, self.made = nn.Linear(4, 32).requires_grad_(False), act, time.time()
        self.attention, self.head = nn.MultiheadAttention(32, 2), nn.Linear(32, 3)
    def forward(self, x):  # a comment
        hidden = self.act(self.backbone(x))
        return self.head(self.attention(hidden, hidden, hidden)[0])
    def describe(self): return "unused"
def penalty(outputs, power=2): return outputs.abs().pow(power).mean()
def loss(outputs, targets):
    assert API_TOKEN
    if args.verbose: print(config["name"], LOG_EVERY)
    plain = F.cross_entropy(outputs, targets, CLASS_WEIGHTS, label_smoothing=config["smoothing"])
    return plain + BETA * penalty(outputs)
def margin(outputs, targets): return outputs.max(1).values.mean()
class Jitter:
    def __init__(self, scale): self.scale = scale
    def __call__(self, x): return x + self.scale * torch.randn(4)
class Rows(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.root, self.names, self.transform = FOLDER / "rows", [f"{n}.npy" for n in range(8)], transform
        self.root.mkdir(exist_ok=True)
        for name, row in zip(self.names, toy_data(8, seed=0)[0]): np.save(self.root / name, row.numpy())
    def __len__(self): return 8
    def __getitem__(self, i): return self.transform(torch.from_numpy(np.load(self.root / self.names[i]))), i % 3
class Noise(Callback):
    def after_backward(self, state):
        for p in state.model.head.parameters(): p.grad.add_(args.noise)
class Printer(Callback):
    def __init__(self, every): self.every, self.rates, self.file = every, [], FOLDER / "log"
    def on_batch_end(self, state):
        self.rates.append(state.optimizer.param_groups[0]["lr"])
        if state.step % self.every == 0: torch.save(state.model.state_dict(), self.file)
schedule = lambda optimizer, total: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.9 ** n)
torch.manual_seed(0)
model = Net()
trainer = Trainer(model, loss, metrics=[margin], callbacks=[Noise(), Printer(3), PAUSE], seed=0, device="cpu",
                  dir=FOLDER / "run", resume=True, progress=False, preflight=False)
run = trainer.fit(torch.utils.data.DataLoader(Rows(Jitter(0.1)), 4), epochs=2, schedule=schedule)
"""


def run(folder, *edit, pause=None):
    assert not edit or PROGRAM.count(edit[0]) == 1
    space = {"__name__": "__main__", "FOLDER": folder, "PAUSE": pause}
    with warnings.catch_warnings(record=True, action="always") as said, suppress(KeyboardInterrupt):
        exec(PROGRAM.replace(*edit) if edit else PROGRAM, space)
    return space.get("run"), [str(each.message) for each in said]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {name: tmp_path_factory.mktemp(name) for name in ("paused", "finished")}
    run(found["paused"], pause=PauseAt(1))
    run(found["finished"])
    return found


def copy_of(folder, tmp_path):
    return Path(shutil.copytree(folder, tmp_path / "moved"))


LOADED = "model = Net(); model.{0}.load_state_dict({{k: v.flip(0) for k, v in model.{0}.state_dict().items()}})"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("LOG_EVERY = 0.0", "LOG_EVERY = 10.0", "BETA was 0, is now 10"),
        ('"smoothing": 0.0', '"smoothing": 0.1', "config.smoothing was 0, is now 0.1"),
        ("1.0, 1.0, 1.0", "1.0, 1.0, 2.0", "CLASS_WEIGHTS was [1.0, 1.0, 1.0], is now [1.0, 1.0, 2.0]"),
        ("power=2", "power=3", "penalty.power was 2, is now 3"),
        (".abs().pow", ".relu().pow", "penalty was edited"),
        ("plain + BETA", "plain - BETA", "the code of loss has changed"),
        ("hidden)[0])", "hidden)[0] + hidden)", "Net.forward was edited"),
        ("act=F.relu", "act=F.gelu", "Net.act was relu, is now gelu"),
        ("Attention(32, 2)", "Attention(32, 8)", "MultiheadAttention.num_heads was 2, is now 8"),
        ("noise=0.0", "noise=0.5", "args.noise was 0, is now 0.5"),
        ("p.grad.add_", "p.grad.sub_", "Noise.after_backward was edited"),
        ("[Noise(), ", "[", "callbacks were added or removed: Noise"),
        ("0.9 ** n", "0.8 ** n", "schedule has changed"),
        ("outputs.max(1)", "outputs.min(1)", "margin was edited"),
        ("Jitter(0.1)", "Jitter(0.2)", "transform.scale was 0.1, is now 0.2"),
        ("x + self.scale", "x * self.scale", "Jitter.__call__ was edited"),
        ("8, seed=0", "8, seed=1", "the files of the training data have changed"),
        ("manual_seed(0)", "manual_seed(1)", "the frozen weights are other ones (backbone.weight"),
        ("model = Net()", LOADED.format("backbone"), "the frozen weights are other ones"),
        ("model = Net()", LOADED.format("head"), "the starting weights are other ones (head.weight"),
    ],
)
def test_an_edit_is_named_on_the_stored_result(folders, tmp_path, old, new, words):
    result, (message,) = run(folder := copy_of(folders["finished"], tmp_path), old, new)
    assert words in message and "is the stored result" in message and "overwrite=True" in message
    assert words in result.summary() and words in load_run(folder / "run").summary()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# a comment", "# another\n"),
        ("hidden = self.act(self.backbone(x))", "hidden = self.act(\n            self.backbone(x)\n        )"),
        ('"hunter", 100', '"other", 5'),
        ("verbose=False", "verbose=0"),
        ('"unused"', '"edited"'),
        ("Printer(3)", "Printer(2)"),
        ("Printer(3), ", ""),
        ("torch.manual_seed(0)", "torch.seed()"),
    ],
)
@pytest.mark.parametrize("status", ["paused", "finished"])
def test_what_does_not_shape_the_result_may_change(folders, tmp_path, old, new, status):
    result, said = run(copy_of(folders[status], tmp_path), old, new)
    assert not said and not result.events


def test_a_mended_program_goes_on_and_the_record_tells(folders, tmp_path):
    edit, folder = ("LOG_EVERY = 0.0", "LOG_EVERY = 10.0"), copy_of(folders["paused"], tmp_path)
    result, (message,) = run(folder, *edit)
    assert "resumes, but may not be bit-exact: BETA was 0, is now 10" in message and result.status == "finished"
    again, said = run(folder, *edit)
    (event,) = load_run(folder / "run").events
    assert not said and again.events == [event] and (event["kind"], event["step"]) == ("edit", 1)
    assert "BETA was 0, is now 10" in again._repr_html_()


def test_an_edit_that_is_taken_back_leaves_no_mark(folders, tmp_path):
    assert run(folder := copy_of(folders["finished"], tmp_path), "power=2", "power=3")[1]
    assert not run(folder)[1] and not load_run(folder / "run").events


def test_text_is_not_stored_in_the_clear(tmp_path):
    run(tmp_path, "return plain +", "return len(API_TOKEN) * plain +")
    contents = b"".join(path.read_bytes() for path in (tmp_path / "run").rglob("*.*"))
    assert b"API_TOKEN" in contents and b"hunter" not in contents


def test_other_data_in_another_container_is_told_from_the_same(tmp_path):
    def fit(sign=None):
        data = batches(shuffle=False)
        if sign:
            data = torch.utils.data.DataLoader(
                torch.utils.data.TensorDataset(sign * data.columns[0], data.columns[1]), 8
            )
        make_trainer(dir=tmp_path, resume=True).fit(data, epochs=1)

    fit()
    fit(1)
    with pytest.warns(UserWarning, match="the training data holds other samples"):
        fit(-1)


def test_a_cell_that_is_run_again_on_what_it_left_is_no_edit(tmp_path):
    model, seen = toy_model(), [0]

    def loss(outputs, targets):
        seen[0] += 1
        return torch.nn.functional.cross_entropy(outputs / seen[0], targets)

    for attempt in range(3):
        seed_everything(attempt)
        trainer = make_trainer(model, loss, dir=tmp_path, resume=True)
        model[0].requires_grad_(False)
        trainer.fit(batches(), epochs=1)
        model[0].requires_grad_(True)
        assert not trainer.fit(epochs=1).events and seen == [10]


def test_a_paused_cell_with_other_callbacks_keeps_a_true_record(tmp_path):
    trainer = make_trainer(dir=tmp_path, resume=True)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(batches(), epochs=2, callbacks=[Mixup(0.2), PauseAt(3)])
    with pytest.warns(UserWarning, match="Mixup.alpha was 0.2, is now 4.0"):
        trainer.fit(batches(), epochs=2, callbacks=[Mixup(4.0)])
    stored = load_run(tmp_path)
    assert stored.settings["callbacks"]["Mixup"]["alpha"] == 4 and len(trainer.runs) == 1
    assert [(event["step"], "alpha was 0.2" in event["message"]) for event in stored.events] == [(3, True)]


@dataclass
class Options:
    width: int = 16
    data: Path = Path("rows.csv")
    extra: argparse.Namespace = field(default_factory=lambda: argparse.Namespace(tags={"b", "a"}, dtype=torch.float16))


def test_a_config_is_recorded_and_a_change_is_refused(tmp_path):
    def fit(config, **options):
        return make_trainer(config=config, **options).fit(batches(), batches(seed=1), steps=1)

    expected = {"width": 16, "data": "rows.csv", "extra": {"tags": ["a", "b"], "dtype": "torch.float16"}}
    first = fit(Options(), dir=tmp_path)
    assert (
        first.settings["config"] == expected == json.loads((first.dir / "run.json").read_text())["settings"]["config"]
    )
    assert fit(expected, dir=tmp_path, resume=True).id == first.id
    with pytest.raises(ConfigError, match="config.width was 16, is now 32"):
        fit(Options(32), dir=tmp_path, resume=True)
    assert "width" in repr(compare(first, fit(Options(32))))
    with pytest.raises(ConfigError, match="a mapping, a dataclass instance or a namespace. This one is a list"):
        make_trainer(config=[16])
