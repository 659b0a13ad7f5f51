import pytest
import torch.nn.functional as F

from nbtrain import Batches, ConfigError, EarlyStopping, Trainer, accuracy, compare, load_run
from nbtrain.testing import toy_data, toy_model

TRAIN, VALID = Batches(*toy_data(), batch_size=32, shuffle=True), Batches(*toy_data(seed=1), batch_size=None)


def fit(valid=VALID, name=None, **options):
    options = {"metrics": {"acc": accuracy}, "seed": 0, "progress": False, **options}
    return Trainer(toy_model(), F.cross_entropy, **options).fit(TRAIN, valid, epochs=6, name=name)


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
