"""What a fit says when it ends is true, and its advice runs as typed in a real kernel."""

import html
import json
import math
import re
import shutil
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from crowd import both, net, sgd_trainer
from forking import on_ranks
from jupyter_client.manager import start_new_kernel
from support import PauseAt, assert_same, batches, learned, loader, make_trainer, streams
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nbtrain import Batches, Best, Callback, Checkpoints, EarlyStopping, Last, Phase, accuracy, load_run
from nbtrain.core.view import view_of_run
from nbtrain.display.advice import start_was_better, weights
from nbtrain.preflight import PreflightWarning
from nbtrain.testing import toy_data, toy_model

SETUP = """
import math, os, warnings, torch, torch.nn.functional as F
from torch import nn
from nbtrain import *
from nbtrain.testing import toy_data, toy_model

train, valid = Batches(*toy_data(), batch_size=16, shuffle=True), Batches(*toy_data(seed=1), batch_size=32)

def new(model=None, **options):
    options = {"lr": 0.03, "seed": 0, "device": "cpu", "preflight": False, **options}
    return Trainer(model or toy_model(), F.cross_entropy, **options)

class Spoil(Callback):
    "Trains uphill after so many epochs of a fit."
    def __init__(self, epochs):
        self.steps = 6 * epochs
    def after_losses(self, state, losses):
        return {"loss": -losses["loss"]} if state.training and state.step - state.first_step >= self.steps else None

def pause(state):
    if state.step == 8:
        raise KeyboardInterrupt
"""
RESTORE = r"(\S+\.restore\(\S+\)) brings them back"


@dataclass
class Cell:
    card: str = ""  # the last result, as text
    html: str = ""
    printed: str = ""
    error: str = ""
    value: str = ""


@pytest.fixture(scope="module")
def client():
    manager, client = start_new_kernel(startup_timeout=120)
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def cell(client, tmp_path):
    """Runs a cell in a notebook that has run only `SETUP`."""

    def run(code, fails=False, typed=()):
        found, answers = Cell(), iter(typed)

        def hear(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                found.printed += content["text"]
            elif kind == "error":
                found.error += re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            elif kind == "execute_result":
                found.value = content["data"]["text/plain"]
            elif kind in ("display_data", "update_display_data") and any(content["data"].values()):
                found.card, found.html = (content["data"].get(form, "") for form in ("text/plain", "text/html"))

        hooks = {"output_hook": hear, "stdin_hook": lambda _: client.input(next(answers))}
        reply = client.execute_interactive(code, timeout=200, allow_stdin=True, stop_on_error=False, **hooks)
        assert (reply["content"]["status"] == "error") == fails, found.error
        return found

    run(f"%reset -f\n{SETUP}\nos.chdir({str(tmp_path)!r})")
    return run


def advice(text, pattern=RESTORE):
    (code,) = re.findall(pattern, text)
    return code


def loss_of(cell, trainer):
    return float(cell(f"{trainer}.evaluate(valid)['loss']").value)


HOLDER = """
class Experiment:
    def __init__(self):
        self.trainer = new()
    def go(self):
        return self.trainer.fit(train, valid, epochs=4, callbacks=[Spoil(2)])
study = Experiment()
study.go()
"""
FIT = "fit(train, valid, epochs=4, callbacks=[Spoil(2)])"


@pytest.mark.parametrize(
    ("code", "name"),
    [
        (f"trainer = new(); run = trainer.fit(train, epochs=1); alias = t = new(); t.{FIT}", "t"),
        (HOLDER, "study.trainer"),
        (f"def go(trainer):\n    return trainer.{FIT}\nmine = new()\ngo(mine)", "mine"),
        (f"ts = {{0.5: new()}}\nfor t in ts.values():\n    t.{FIT}\nt = None", "ts[0.5]"),
    ],
    ids=["another name", "an attribute", "an argument", "a loop"],
)
def test_the_advice_restores_this_fit_also_after_later_ones(cell, code, name):
    typed = advice(cell(code).card)
    assert typed == f"{name}.restore({name}.runs[0].best)"
    best = float(cell(f"min({name}.runs[0].history['valid/loss'])").value)
    cell(f"run = {name}.fit(epochs=1)")
    assert loss_of(cell, name) != best
    cell(typed)
    assert loss_of(cell, name) == best and advice(cell(f"{name}.runs[0]").card) == typed


@pytest.mark.parametrize(
    "code",
    [
        f"new().{FIT}",
        f"def go():\n    trainer = new()\n    return trainer.{FIT}\ngo()",
        f"for seed in (0, 1):\n    t = new(seed=seed)\n    t.{FIT}",
    ],
    ids=["no name", "a local name", "a name that a loop reuses"],
)
def test_no_code_is_offered_where_none_would_run(cell, code):
    cell("trainer = new(); run = trainer.fit(train, valid, epochs=1)")
    card = cell(code).card
    assert "This fit's Run has them as .best" in card and ".restore(" not in card


def test_a_pause_names_the_trainer(cell):
    fit = "t.fit(train, epochs=2, callbacks=DebugCallback('on_batch_end', pause))"
    paused = cell(f"for seed in (0, 1):\n    t = new()\n    {fit}", fails=True)
    typed = advice(paused.card, r"(\S+) goes on from here")
    assert typed == advice(paused.error, r"Go on with (\S+)\.") and "finished" in cell(typed).card


@pytest.mark.parametrize(
    ("code", "row"),
    [
        ("t.fit(epochs=2, callbacks=[Spoil(0)])", -1),
        ("run = t.fit(epochs=2, start=run.best, callbacks=[Spoil(0)])", 1),
        ("t.restore(run.best); t.fit(epochs=2, callbacks=[Spoil(0)])", 1),
        ("t = new(); t.fit(train, valid, epochs=2, start=load_run('runs').best, callbacks=[Spoil(0)])", 1),
        ("old, t = t, new(); t.fit(train, valid, epochs=2, start=run, callbacks=[Spoil(0)])", -1),
    ],
    ids=["again", "start", "restore", "a loaded run", "another trainer"],
)
def test_a_fit_that_got_worse_gives_the_way_back_to_its_start(cell, code, row):
    cell(f"t = new(dir='runs'); run = t.{FIT}")
    start = float(cell(f"run.history['valid/loss'][{row}]").value)
    card = cell(code).card
    best = float(cell("min(t.runs[-1].history['valid/loss'])").value)
    assert re.search(rf"start was better: valid/loss was {start:.4g} .* {best:.4g} at best", card)
    assert (
        "the best" not in card.lower()
        and cell("t.runs[-1].best.step > t.runs[-1].settings['from_step']").value == "True"
    )
    cell(advice(card))
    assert loss_of(cell, "t") == start


def test_a_loaded_run_advises_in_its_own_name(cell):
    cell(f"t = new(dir='runs'); t.{FIT}; t.fit(epochs=1, start=t.runs[0].best, callbacks=[Spoil(0)]); del t")
    cell("import shutil; shutil.move('runs', 'moved')")
    cell("first, second, fresh = load_run('moved', 0), load_run('moved'), new()")
    cell("best = min(first.history['valid/loss'])")
    for name, then in (("first", "del first"), ("second", "")):
        checkpoint = advice(cell(name).card, r"brings them back from (\S+)\.")
        assert cell(f"fresh.restore({checkpoint}); fresh.evaluate(valid)['loss'] == best").value == "True"
        cell(then)
    assert checkpoint == "second.parent.best"


BROKEN = """
class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x[:, :3])
def go():
    new(Net(4, 3), progress=False).fit(train, epochs=1)
go()
"""


def test_an_error_has_its_message_once_and_the_users_frames(cell):
    shown = cell(BROKEN, fails=True).error
    assert shown.count("cannot be multiplied") == 1 and "in go" in shown and "x[:, :3]" in shown
    assert not re.search(r"(nbtrain|torch)/\S+\.py", shown)
    assert len(json.loads(cell(advice(shown, r"indices, run: (.*)")).value)) == 16
    assert "forward" in cell("%debug", typed=["exceptions 0", "where", "quit"]).printed
    whole = cell(advice(shown, r"full traceback, run: (.*)")).error
    assert "nbtrain/engine/step.py" in whole and "torch/nn/modules/linear.py" in whole


def test_an_errors_batch_is_fetched_as_it_says(cell):
    cell("x, y = toy_data(); x[37, 2] = math.nan")
    shown = cell("new().fit(Batches(x, y, batch_size=16), epochs=1)", fails=True).error
    assert not re.search(r"\berror\.\w", shown)
    assert cell(advice(shown, r"the batch, run: (.*)") + "[0].isnan().nonzero().tolist()").value == "[[5, 2]]"
    assert cell(advice(shown, r"indices, run: (.*)")).value == "[37]"


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_sets_error_keeps_its_line_and_a_cause_that_it_does_not_quote(cell, workers):
    code = """
class Rows(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        try:
            return {}["a missing " + "key"]
        except KeyError as error:
            raise OSError("no such " + "image") from error
"""
    fit = f"new(progress=False).fit(torch.utils.data.DataLoader(Rows(*toy_data()), num_workers={workers}), epochs=1)"
    shown = cell(code + fit, fails=True).error
    assert shown.count("no such image") == 1 and "raise OSError" in shown and not re.search(r"nbtrain/\S+\.py", shown)
    assert workers or "KeyError: 'a missing key'" in shown


@pytest.mark.parametrize("progress", ["auto", "html", "text", False])
def test_a_preflight_warning_shows_once(cell, progress):
    shown = cell(f"new(lr=10.0, preflight=True, progress={progress!r}).fit(train, steps=1);")
    assert (shown.printed + shown.html).count("exploded in trial steps") == 1


def test_the_way_to_turn_a_check_off_brings_its_import(cell):
    card = cell("del Preflight; new(preflight=True, lr=10.0).fit(train, steps=1)").html
    (argument, statement), *_ = re.findall(r"If this is intended: (\S+) \((.*?)\)", html.unescape(card))
    assert "exploded" not in cell(f"{statement}; new({argument}, lr=10.0).fit(train, steps=1)").html


def test_a_preflight_warning_that_the_card_shows_can_still_be_caught(cell):
    fit = "new(lr=10.0, preflight=True).fit(train, steps=1)"
    caught = cell(
        f"with warnings.catch_warnings(record=True) as said:\n    {fit}\n[each.category.__name__ for each in said]"
    )
    assert "PreflightWarning" in caught.value
    assert "PreflightWarning" in cell(f"with warnings.catch_warnings(action='error'):\n    {fit}", fails=True).error


def test_a_preflight_warning_is_printed_in_a_script(capsys):
    with warnings.catch_warnings(action="always", category=PreflightWarning):
        warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)
        make_trainer(lr=10.0, progress="auto").fit(batches(), steps=1)
    assert capsys.readouterr().err.count("exploded in trial steps") == 1


def test_what_launch_shows(cell):
    code = "launch(lambda: new(preflight=True, lr=10.0).fit(train, valid, epochs=1));"
    shown = cell(code)
    assert (shown.printed + shown.html).count("exploded in trial steps") == 1
    code = f"""
def go():
    trainer = new()
    trainer.{FIT.replace("Spoil(2)", "Spoil(1)")}
    x, y = toy_data()
    x[37, 2] = math.nan
    new(progress=False).fit(Batches(x, y, batch_size=16), epochs=1)
launch(go)"""
    shown = cell(code, fails=True)
    assert "This fit's Run has them as .best" in shown.card and "in go" in shown.error
    assert shown.error.count("This is bad data") == 1 and not re.search(r"nbtrain/\S+\.py", shown.error)
    assert cell(advice(shown.error, r"indices, run: (.*)")).value == "[37]"


@pytest.mark.parametrize("progress", ["auto", "text", False])
def test_a_bad_validation_sample_shows_once(cell, progress):
    cell("x, y = toy_data(seed=1); x[37, 2] = math.nan")
    shown = cell(f"new(progress={progress!r}).fit(train, Batches(x, y, batch_size=16), epochs=3);")
    assert (shown.printed + shown.html).count("Repair or remove") == 1


# The start


class Uphill(Callback):
    def __init__(self, after=0):
        self.after = after

    def after_losses(self, state, losses):
        return {"loss": -losses["loss"]} if state.training and state.step >= self.after else None


TRAIN, VALID = batches(96), batches(96, seed=1, shuffle=False)


def trained(*callbacks, **options):
    trainer = make_trainer(lr=0.03, preflight=False, metrics={"acc": accuracy}, **options)
    trainer.fit(TRAIN, VALID, epochs=4, callbacks=callbacks)
    return trainer


def worse(trainer, valid=VALID, **arguments):
    return view_of_run(trainer.fit(TRAIN, valid, epochs=1, callbacks=[Uphill()], **arguments))


def test_a_fit_that_improves_is_the_best_of_itself():
    trainer = make_trainer(lr=0.003, preflight=False)
    first, second = (view_of_run(trainer.fit(TRAIN, VALID, epochs=1)) for _ in range(2))
    assert not start_was_better(first) and not start_was_better(second)
    assert weights(second).endswith("the last and the best by valid/loss in this fit.")


@pytest.mark.parametrize(
    ("valid", "compares"),
    [
        (Batches(*toy_data(seed=1), batch_size=40, shuffle=True), True),
        (DataLoader(TensorDataset(*toy_data(seed=1)), 32), True),
        (batches(96, seed=2), False),
        (batches(50, seed=1), False),
    ],
)
def test_the_start_counts_only_on_the_same_samples(valid, compares):
    assert start_was_better(worse(trained(), valid)) == compares


@pytest.mark.parametrize(
    ("loss", "monitor", "compares"),
    [
        (nn.CrossEntropyLoss(), "valid/loss", True),
        (partial(F.cross_entropy, label_smoothing=0.5), "valid/loss", False),
        (partial(F.cross_entropy, label_smoothing=0.5), "valid/acc", True),
        (F.cross_entropy, "valid/other", False),
    ],
)
def test_the_start_counts_only_by_the_same_measure(loss, monitor, compares):
    metrics = {"acc": accuracy, "other": accuracy}
    trainer = make_trainer(None, loss, lr=0.03, preflight=False, metrics=metrics, monitor=monitor)
    view = worse(trainer, start=trained().runs[0].last, lr=0.3)
    assert start_was_better(view) == compares


@pytest.mark.parametrize("again", ["", "start=first.last"])
def test_the_start_does_not_count_once_a_global_of_the_loss_has_changed(cell, again):
    cell("W = 1; t = Trainer(toy_model(), lambda a, b: W * F.cross_entropy(a, b), lr=0.03, preflight=False)")
    cell("first = t.fit(train, valid, epochs=2)")
    card = cell(f"W = 10; t.fit(epochs=1, {again})").card
    assert "The model now holds" in card and "start was better" not in card
    assert "start was better" in cell("t.fit(epochs=1, lr=3.0, callbacks=[Spoil(0)])").card


def test_weights_that_were_changed_by_hand_have_no_known_value():
    trainer = trained()
    trainer.model[4].reset_parameters()
    assert worse(trainer).start is None


def test_the_start_is_what_early_stopping_restored():
    trainer = trained(Uphill(24), EarlyStopping(patience=9, restore_best=True))
    losses = trainer.runs[0].history["valid/loss"]
    assert worse(trainer).start.value == worse(trainer, start=trainer.runs[0]).start.value == min(losses) < losses[-1]


def test_the_start_survives_a_pause_and_a_new_process(tmp_path):
    def script(pause):
        trainer = trained(dir=tmp_path, resume=True)
        with suppress(KeyboardInterrupt):
            trainer.fit(epochs=3, callbacks=[Uphill(), PauseAt(pause)])
        return trainer

    script(50)
    first, second = script(65).runs[0], load_run(tmp_path)
    assert second.status == "interrupted" and view_of_run(second).start.value == first.history["valid/loss"][-1]
    assert start_was_better(view_of_run(script(70).resume())) and start_was_better(view_of_run(load_run(tmp_path)))


def test_a_checkpoint_of_the_release_is_a_start_too(tmp_path):
    stored = load_run(shutil.copytree(Path(__file__).with_name("fixtures") / "format-1", tmp_path / "run"), 0)
    view = worse(make_trainer(preflight=False), loader(seed=1), start=stored.best)
    assert view.start.value == stored.history["valid/loss"][-1] and view_of_run(stored).start is None


def test_a_best_that_was_not_kept_is_not_offered(tmp_path):
    trained(Uphill(24), Checkpoints(keep=Last(1)), dir=tmp_path, monitor=Best("valid/loss"))
    html = load_run(tmp_path)._repr_html_()
    assert "was not kept" in html and "restore(" not in html


# A validation that is not finite


def spoiled(*rows, column=2):
    x, y = toy_data(seed=1)
    x[list(rows), column] = math.nan
    return x, y


def said_by(fit):
    with warnings.catch_warnings(record=True, action="always") as said:
        run = fit()
    return [event["message"] for event in run.events if event["kind"] == "nonfinite"], [str(w.message) for w in said]


class Root(nn.Module):
    def forward(self, x):
        return (x + 100).sqrt() - 10


def negative():
    x, y = toy_data(seed=1)
    x[61, 0] = -1000
    return Batches(x, y, batch_size=32)


@pytest.mark.parametrize(
    ("valid", "words"),
    [
        (
            Batches(*spoiled(37), batch_size=16, shuffle=True),
            "the input, batch[0], is not finite, for sample 37 of the validation data (sample 37 has nan at [2])",
        ),
        (DataLoader(TensorDataset(*spoiled(90, 5, 6)), 16), "for samples 5, 6, 90 of"),
        (
            Batches(*spoiled(*range(12)), batch_size=1),
            "6, 7 of the validation data (sample 0 has nan at [2]), and the loss of 4 more",
        ),
        (list(Batches(*spoiled(37), batch_size=16)), "for row 5 of batch 2 of"),
        (negative(), "sqrt gave NaN in module 0 (Root), for sample 61 of the validation data. A root has no value"),
    ],
)
def test_a_bad_validation_sample_is_named_once(valid, words):
    trainer = make_trainer(nn.Sequential(Root(), toy_model()), preflight=False)
    (event,), (warning,) = said_by(lambda: trainer.fit(TRAIN, valid, epochs=3))
    assert words in event and event in warning and "\n" not in event


def test_a_nan_that_the_loss_masks_is_not_blamed():
    def loss(outputs, targets):
        return F.mse_loss(outputs[~targets.isnan()], targets[~targets.isnan()])

    x, _ = spoiled(37)
    y = torch.zeros(96, 3)
    y[::5, 1] = math.nan
    trainer = make_trainer(None, loss, preflight=False)
    (event,), _ = said_by(lambda: trainer.fit([(toy_data()[0], y)], Batches(x, y, batch_size=16), epochs=1))
    assert "for sample 37 of" in event


def test_the_phase_whose_loss_is_not_finite_is_explained():
    model = toy_model()
    steps = {"a": lambda model, batch: model[0].weight.sum(), "b": lambda model, batch: model(batch[0]).mean()}
    phases = {name: Phase(step, torch.optim.SGD(model.parameters(), 0.01)) for name, step in steps.items()}
    trainer = make_trainer(model, None, phases=phases, preflight=False)
    (event,), _ = said_by(lambda: trainer.fit(TRAIN, Batches(*spoiled(37), batch_size=16), epochs=2))
    assert event.startswith("valid/b/loss is nan") and "sample 37 of" in event


def test_it_is_not_said_again_after_a_resume(tmp_path):
    def script(pause):
        trainer = make_trainer(preflight=False, dir=tmp_path, resume=True, callbacks=[PauseAt(pause)])
        with suppress(KeyboardInterrupt):
            trainer.fit(TRAIN, Batches(*spoiled(37), batch_size=16), epochs=3)
        return trainer.runs[0]

    (events, warned), (later, again) = said_by(partial(script, 15)), said_by(partial(script, None))
    assert len(events) == len(warned) == 1 and later == events and not again


def test_only_the_first_bad_validation_costs_anything_and_training_does_not_feel_it():
    def fit(*rows):
        model, passes = toy_model(), []
        model.register_forward_pre_hook(lambda module, inputs: passes.append((module.training, torch.rand(1))) and None)
        trainer = make_trainer(model, preflight=False)
        said_by(lambda: trainer.fit(TRAIN, Batches(*spoiled(*rows), batch_size=16, shuffle=True), epochs=3))
        return [training for training, _ in passes].count(False), (learned(trainer), streams())

    (healthy, expected), (bad, found) = fit(), fit(37)
    assert (healthy, bad) == (3 * 6, 3 * 6 + 1)
    assert_same(found, expected)


@both
def test_every_rank_knows_the_samples_and_one_warns(parallel):
    def program():
        trainer = sgd_trainer(parallel, net(), preflight=False)
        return said_by(lambda: trainer.fit(TRAIN, Batches(*spoiled(3, 20, 95), batch_size=14), epochs=2))

    (events, warned), (others, silent) = on_ranks(program)
    assert events == others and len(events) == len(warned) == 1 and not silent
    assert "for samples 3, 20, 95 of" in events[0]
