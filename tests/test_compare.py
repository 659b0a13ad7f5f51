import json
import re
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nbtrain import Batches, Callback, ConfigError, DebugCallback, EarlyStopping, Trainer, accuracy, compare, load_run
from nbtrain.testing import toy_data, toy_model

TRAIN, VALID = Batches(*toy_data(), batch_size=32, shuffle=True), Batches(*toy_data(seed=1), batch_size=None)


def fit(valid=VALID, name=None, loss=F.cross_entropy, train=TRAIN, **options):
    options = {"metrics": {"acc": accuracy}, "seed": 0, "progress": False, **options}
    return Trainer(toy_model(), loss, **options).fit(train, valid, epochs=6, name=name)


def test_loaded_runs_compare_as_live_ones_do(tmp_path):
    runs = [fit(lr=lr, dir=tmp_path / name) for name, lr in {"low": 1e-4, "high": 0.3}.items()]
    live, loaded = compare(*runs), compare(load_run(tmp_path / "low"), tmp_path / "high")
    assert repr(live) == repr(loaded) == repr(compare(runs)) and live.winner is runs[1]
    assert loaded.settings == {"lr": {"low/fit-1": 1e-4, "high/fit-1": 0.3}}
    row, losses = loaded.best["high/fit-1"], runs[1].history["valid/loss"]
    assert (row["step"], row["valid/loss"]) == (runs[1].best.step, min(losses))
    assert row["valid/acc"] == runs[1].history["valid/acc"][losses.index(min(losses))]
    assert list(loaded.to_pandas()["settings/lr"]) == [1e-4, 0.3]


def test_the_curves_are_overlaid(tmp_path):
    runs = [fit(lr=1e-3), fit(lr=1e-2)]
    plot = compare(*runs).plot("acc", file=tmp_path / "plots" / "both.pdf")
    drawn = [list(line.get_ydata()) for line in plot.axes[0].lines]
    assert all(list(run.history["valid/acc"]) in drawn for run in runs)
    assert [text.get_text() for text in plot.legends[0].get_texts()] == ["fit-1 #1", "fit-1 #2", "best"]
    assert (tmp_path / "plots" / "both.pdf").read_bytes().startswith(b"%PDF")


def test_runs_of_different_kinds():
    odd = "<script>$\\x$"
    comparison = compare(fit(name=odd, callbacks=[EarlyStopping(patience=9)]), fit(None, "bare", metrics={}))
    assert comparison.winner is None and comparison.best["bare"]["at"] == "last"
    assert comparison.settings["validates"] == {odd: True, "bare": False}
    assert comparison.settings["callbacks.EarlyStopping"][odd]["patience"] == 9
    assert "<script>" not in comparison._repr_html_() and "&lt;script&gt;" in comparison._repr_html_()


def test_a_run_beside_itself_and_what_is_no_run():
    run = fit()
    assert "No setting differs" in repr(compare(run, run))
    for arguments in [(), (run, None), ([],)]:
        with pytest.raises(ConfigError, match="compare takes"):
            compare(*arguments)


def both_forms(comparison):
    return repr(comparison), comparison._repr_html_()


@pytest.mark.parametrize(
    ("monitor", "words"), [("valid/loss", "lowest valid/loss"), ("valid/acc", "highest valid/acc")]
)
def test_the_star_says_what_it_is_for(monitor, words):
    text, html = both_forms(
        compare(fit(name="slow", lr=1e-5, monitor=monitor), fit(name="fast", lr=0.03, monitor=monitor))
    )
    assert re.search(rf"^fast .*\* {words}$", text, re.M) and f"★ {words}" in html


def test_it_says_why_no_run_is_starred():
    for form in both_forms(compare(fit(), fit(monitor="valid/acc"))):
        assert re.search(r"monitors differ: .* has valid/loss \(min\); .* has valid/acc \(max\)", form)


def rebatched(size, seed=1):
    return list(Batches(*toy_data(seed=seed), batch_size=size))


@pytest.mark.parametrize(
    ("one", "other", "what"),
    [
        ({}, {"valid": Batches(*toy_data(seed=2), batch_size=None)}, "validation data"),
        ({}, {"valid": DataLoader(TensorDataset(*toy_data(50, seed=1)), 8)}, "validation data"),
        ({"valid": rebatched(32)}, {"valid": rebatched(32, seed=2)}, "validation data"),
        ({}, {"valid": DataLoader(TensorDataset(*toy_data(seed=1)), 64, drop_last=True)}, "validation data"),
        ({"valid": [toy_data(50, seed=1)]}, {"valid": [toy_data(60, seed=1)]}, "validation data"),
        ({}, {"loss": nn.CrossEntropyLoss(label_smoothing=0.2)}, "loss"),
        ({"loss": lambda a, b: F.cross_entropy(a, b)}, {"loss": lambda a, b: 2 * F.cross_entropy(a, b)}, "loss"),
    ],
)
def test_values_that_do_not_compare_get_a_warning(one, other, what, tmp_path):
    runs = [fit(name=name, dir=tmp_path / name, **options) for name, options in {"a": one, "b": other}.items()]
    for comparison in (compare(runs), compare(tmp_path / "a", tmp_path / "b")):
        for form in both_forms(comparison):
            assert f"Warning: the {what} differs between a and b" in form and "No setting differs" not in form
        with pytest.warns(UserWarning, match=f"the {what} differs"):
            assert comparison.winner is not None


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"valid": Batches(*toy_data(seed=1), batch_size=7, shuffle=True)}),
        ({}, {"valid": DataLoader(TensorDataset(*toy_data(seed=1)), 8)}),
        ({}, {"valid": DataLoader(TensorDataset(*toy_data(seed=1)), 32, drop_last=True)}),
        ({}, {"valid": rebatched(32)}),
        ({"valid": rebatched(32)}, {"valid": rebatched(40)}),
        ({"valid": rebatched(64)[:1]}, {"valid": DataLoader(TensorDataset(*toy_data(seed=1)), 64, drop_last=True)}),
        ({}, {"loss": nn.CrossEntropyLoss()}),
        ({"loss": partial(F.cross_entropy, label_smoothing=0.2)}, {"loss": nn.CrossEntropyLoss(label_smoothing=0.2)}),
    ],
)
def test_the_same_thing_in_another_form_gets_none(one, other):
    comparison = compare(fit(**one), fit(**other))
    with warnings.catch_warnings(action="error"):
        assert "Warning" not in repr(comparison) and comparison.winner


def notebook(code, space=None):
    "The globals after a cell."
    space = space or {"__name__": "__main__", "F": F, "nn": nn, "torch": torch, "Callback": Callback}
    exec(compile(code, "cell", "exec"), space)
    return space


@pytest.mark.parametrize(
    ("setup", "smoothing", "edit", "name"),
    [
        ("S = 0.0", "S", "S = 0.25", "S"),
        ("cfg = {'s': 0.0}", "cfg['s']", "cfg['s'] = 0.25", "cfg.s"),
        ("class CFG: s = 0.0", "CFG.s", "CFG.s = 0.25", "CFG.s"),
        ("from argparse import Namespace; args = Namespace(s=0.0)", "args.s", "args.s = 0.25", "args.s"),
        ("def helper(): return 0.0", "helper()", "def helper(): return 0.25", "helper"),
        ("S = 0.0\nhelper = lambda: S", "helper()", "S = 0.25", "S"),
        ("W = torch.zeros(3)", "float(W[1])", "W[1] = 0.25", "W"),
        ("crit = nn.CrossEntropyLoss()", "crit.label_smoothing", "crit.label_smoothing = 0.25", "crit.label_smoothing"),
    ],
)
def test_a_loss_is_also_what_it_reads(setup, smoothing, edit, name, tmp_path):
    space = notebook(f"{setup}\ndef loss(a, b): return F.cross_entropy(a, b, label_smoothing={smoothing})")
    first, same = fit(name="a", loss=space["loss"], dir=tmp_path), fit(name="same", loss=space["loss"])
    assert repr(compare(first, same)).endswith("No setting differs.")
    other = fit(name="b", loss=notebook(edit, space)["loss"])
    assert f"Warning: the loss (it reads {name}) differs between a and b" in repr(compare(tmp_path, other))


def test_what_a_job_writes_is_no_difference_and_no_text_is_stored():
    space = notebook("""
calls, seen, tally, cfg, beta, TOKEN = 0, [], {"n": 0}, {"w": 1.0, "lr": 0.1}, 0.0, "hunter2"
class Anneal(Callback):
    def on_epoch_begin(self, state):
        global beta
        beta = state.epoch / 10
def counter(n=0):
    def tick():
        nonlocal n
        n += 1
    return tick
tick = counter()
def count():
    tick()
    tally["n"] += 1
def loss(a, b):
    global calls
    calls += bool(TOKEN)
    seen.append(calls)
    count()
    return F.cross_entropy(a, b) * cfg["w"] + beta * a.mean()
""")
    runs = []
    for lr in (0.1, 0.2):
        space["cfg"]["lr"] = space["mean"] = lr
        runs.append(fit(loss=space["loss"], callbacks=[space["Anneal"]()]))
    assert repr(compare(runs)).endswith("No setting differs.") and "hunter2" not in json.dumps(runs[0].settings)


def test_other_training_data_is_a_difference_but_no_warning():
    text = repr(compare(fit(name="a"), fit(name="b", train=Batches(*toy_data(seed=5), batch_size=32, shuffle=True))))
    assert "The training data differs between a and b" in text and "No setting" not in text and "Warning" not in text


def test_a_run_that_was_stored_without_its_fingerprints(tmp_path):
    new, old = fit(name="new"), fit(name="old", dir=tmp_path)
    assert repr(compare(new, tmp_path)).endswith("No setting differs.")
    facts = json.loads((old.dir / "run.json").read_text())
    del facts["data"], facts["start"]
    (old.dir / "run.json").write_text(json.dumps(facts))
    text = repr(compare(new, tmp_path))
    assert "does not tell whether new and old had the same data" in text and "Warning" not in text


def test_no_chart_or_column_is_dropped_unsaid():
    metrics = {f"m{number}": accuracy for number in range(11)}
    rare = DebugCallback("on_epoch_begin", lambda state: state.epoch == 1 and state.log("rare", 1.0))
    runs = [fit(lr=lr, metrics=metrics, monitor="valid/m10", callbacks=[rare]) for lr in (0.01, 0.0100001)]
    comparison = compare(runs)
    text, html = both_forms(comparison)
    assert all(f"<th>{key}</th>" in html for key in ("rare", *(f"valid/{name}" for name in metrics)))
    left = re.search(r"Not drawn: (.*?)\. ", html)[1].split(", ")
    assert "m10" not in left and len(left) + 9 == len([axes for axes in comparison.plot().axes if axes.lines]) == 14
    assert "0.0100001" in text
