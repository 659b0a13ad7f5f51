"""`args()` and the logging that it sets up."""

import logging
import os
import subprocess
import sys
import textwrap
import types
import warnings
from pathlib import Path

import pytest
import torch
from support import PauseAt, assert_same, batches, make_trainer, seed_everything, streams
from tqdm import tqdm

from nbtrain import ConfigError, EventError
from nbtrain.script import Option, args


@pytest.fixture(autouse=True)
def as_a_script(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.delitem(sys.modules, "IPython", raising=False)
    loggers = [logging.getLogger(), logging.getLogger("nbtrain.fit")]
    before = [(each.handlers[:], each.level, each.propagate) for each in loggers]
    yield
    logging.captureWarnings(False)
    for logger, (handlers, level, propagate) in zip(loggers, before):
        for handler in set(logger.handlers) - set(handlers):
            handler.close()
        logger.handlers[:] = handlers
        logger.setLevel(level)
        logger.propagate = propagate


def messages(text):
    return [line.split(": ", 1)[1] for line in text.splitlines()]


def test_standard_options_reach_the_trainer():
    sys.argv += ["--seed=3", "--device", "cpu", "--steps", "1e1", "--lr", "0.5", "--batch_size", "8", "--dir", "a_b"]
    options = args(epochs=2)
    assert options.batch_size == 8
    trainer = make_trainer(**options.trainer)
    run = trainer.fit(batches(), **options.budget)
    assert (run.settings["seed"], run.settings["lr"], run.last.step) == (3, 0.5, 10)
    assert run.dir == Path("a_b/fit-001").absolute()


@pytest.mark.parametrize(
    ("default", "words", "value"),
    [
        (1, ["-5"], -5),
        (1, ["2_000"], 2000),
        (1, ["2.5e3"], 2500),
        (0.5, ["2"], 2.0),
        (0.5, ["-1e-3"], -0.001),
        ("a", ["two_words here"], "two_words here"),
        (None, ["7"], "7"),
        (Path("a"), ["~/b"], Path.home() / "b"),
        ([1, 2], ["3", "4", "5"], [3, 4, 5]),
        ((1, 0.5), ["3"], [3.0]),
        (Option(type=int), ["7"], 7),
        (Option(0, min=0, max=1.0), ["1"], 1.0),
        (Option("a", choices=["a", "b"]), ["b"], "b"),
        (Option(torch.float32, type=lambda name: getattr(torch, name)), ["int8"], torch.int8),
        *[(False, words, True) for words in ([], ["true"], ["True"], ["YES"], ["y"], ["on"], ["1"])],
        *[(True, [word], False) for word in ("false", "False", "NO", "n", "off", "0")],
    ],
)
def test_own_options(default, words, value):
    read = args(["--my-own", *words], my_own=default).my_own
    assert read == value and type(read) is type(value)


def test_switches_can_be_turned_off():
    assert args("--no-augment", augment=True).augment is False
    assert args([], augment=True).augment is True
    for defaults in ({"cache": True, "no_cache": False}, {"no_cache": False, "cache": True}):
        assert args("--no-cache", **defaults).no_cache is True


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--epochs 0", "at least 1"),
        ("--epochs 2.5", "whole number"),
        ("--epochs", "expected one argument"),
        ("--steps -1", "at least 1"),
        ("--minutes inf", "finite"),
        ("--lr 0", "above 0"),
        ("--lr -1e-3", "above 0"),
        ("--lr nan", "finite"),
        ("--lr 0,001", "finite number"),
        ("--batch-size many", "whole number"),
        ("--seed -1", "at least 0"),
        (f"--seed {2**64}", "at most"),
        ("--device gpu", "not a device"),
        ("--device 99", "not available"),
        ("--dir ''", "a path"),
        ("--resume perhaps --dir runs", "true or false"),
        ("--resume '' --dir runs", "true or false"),
        ("--resume", "--dir"),
        ("--resume --overwrite --dir runs", "exclude each other"),
        ("--epochs 1 --minutes 1", "exclude each other"),
        ("--log-level loud", "debug, info"),
        ("--log-file .", "Cannot write the log file"),
        ("--dropout 1.5", "at most 1"),
        ("--drop 0.5", "Did you mean --dropout?"),
        ("-f kernel.json", "-f is not an option"),
    ],
)
def test_a_bad_command_line_gets_one_line(line, words, capsys):
    with pytest.raises(SystemExit) as caught:
        args(line, epochs=3, dropout=Option(0.1, min=0, max=1))
    out, err = capsys.readouterr()
    assert caught.value.code == 2 and not out
    assert err.startswith("train.py: ") and err.count("\n") == 1 and words in err


@pytest.mark.parametrize("defaults", [{"epochs": 0}, {"budget": 1}, {"shape": {"a": 1}}, {"p": Option(2, max=1)}])
def test_a_bad_declaration_is_the_programmers_error(defaults):
    with pytest.raises(ConfigError, match=next(iter(defaults))):
        args(**defaults)


def test_a_required_option(capsys):
    data = Option(type=Path, required=True)
    assert args("--data x", data=data).data == Path("x")
    with pytest.raises(SystemExit):
        args(data=data)
    assert "--data is required" in capsys.readouterr().err


def test_the_command_line_wins_among_rivals():
    assert args("--steps 5", epochs=3).budget == {"steps": 5}
    options = args("--overwrite", dir="runs", resume=True)
    assert (options.dir, options.resume, options.overwrite) == (Path("runs"), False, True)
    assert not args(resume=True).resume and args("--dir runs", resume=True).resume
    with pytest.raises(ConfigError, match="--epochs"):
        _ = args().budget


def test_only_a_seed_touches_the_random_streams():
    seed_everything(0)
    seeded = streams()
    args()
    assert_same(streams(), seeded)
    seed_everything(1)
    args(seed=0)
    assert_same(streams(), seeded)


def test_help_and_printing(capsys):
    with pytest.raises(SystemExit) as caught:
        args("--help", share=Option(0.5, "up to 100%"), epochs=7)
    out = " ".join(capsys.readouterr().out.split())
    assert caught.value.code == 0 and "up to 100% (default: 0.5)" in out and "in epochs (default: 7)" in out
    args(hidden=4)
    assert not capsys.readouterr().out
    args("--print-args", hidden=4)
    assert capsys.readouterr().out.split()[:2] == ["hidden", "4"]


def test_a_kernels_argv_is_ignored_and_a_run_files_is_not(monkeypatch):
    main = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=object))
    monkeypatch.setitem(sys.modules, "__main__", main)
    sys.argv[:] = ["ipykernel_launcher.py", "-f", "kernel.json", "--seed", "5"]
    assert args().seed is None
    main.__file__ = "train.py"  # as an editor's interactive window sets it
    assert args().seed is None
    sys.argv[:] = ["train.py", "--seed", "5"]
    assert args().seed == 5


@pytest.mark.parametrize(
    ("line", "shown", "filed"),
    [
        ("", "iwe", None),
        ("--log-level DEBUG", "diwe", None),
        ("--log-stderr error", "e", None),
        ("--log-file a/log", "we", "iwe"),
        ("--log-file a/log --log-level debug --log-stderr info", "iwe", "diwe"),
        ("--log-file a/log --log-level error", "e", "e"),
    ],
)
def test_each_line_goes_where_it_should_once(line, shown, filed, capsys):
    logging.getLogger().addHandler(logging.StreamHandler())  # as basicConfig would
    args(line)
    args(line)
    for level in ("debug", "info", "warning", "error"):
        getattr(logging.getLogger("mine"), level)(level[0])
    assert messages(capsys.readouterr().err) == list(shown)
    assert filed is None or messages(Path("a/log").read_text()) == list(filed)


def test_append_and_overwrite(monkeypatch):
    for mode, rank, expected in [
        ("append", 0, "0"),
        ("append", 0, "01"),
        ("overwrite", 0, "0"),
        ("overwrite", 1, "01"),
    ]:
        monkeypatch.setenv("RANK", str(rank))
        args(log_file="log", log_mode=mode)
        logging.info(expected[-1])
        assert messages(Path("log").read_text()) == list(expected)


def test_the_file_gets_the_fit_its_warnings_and_its_error(capsys):
    args(log_file="log")
    with warnings.catch_warnings(action="always"):
        warnings.warn("mind the gap", stacklevel=1)
    with pytest.raises(EventError):
        make_trainer(progress="text").fit(batches(), epochs=2, callbacks=[PauseAt(7, error=KeyError("lost"))])
    log = Path("log").read_text()
    assert log.count("epoch 1  step 5") == "".join(capsys.readouterr()).count("epoch 1  step 5") == 1
    assert "mind the gap" in log and "Traceback" in log and "KeyError: 'lost'" in log


def test_a_log_line_does_not_tear_the_bar(capsys):
    args()
    with tqdm(total=2, desc="bar", leave=False):
        logging.info("whole")
        rows = capsys.readouterr().err.split("\n")
    drawn = [[part for part in row.split("\r") if part.strip()][-1] for row in rows]
    assert drawn[0].endswith("INFO root: whole") and "bar" not in drawn[0] and drawn[1].startswith("bar")


def test_a_real_script_and_a_real_shell():
    """Importing configures no logging, and the file runs alike under python and under IPython's %run."""
    script = """
        import logging, nbtrain, nbtrain.script, nbtrain.cli
        print("handlers", len(logging.root.handlers), logging.root.level)
        print("hidden", nbtrain.args(hidden=4).hidden)
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("import nbtrain; print('cell', nbtrain.args(hidden=4).hidden)")
        shell.run_cell("%run other.py --hidden 6")
    """
    Path("train.py").write_text(textwrap.dedent(script))
    Path("other.py").write_text("import nbtrain; print('run', nbtrain.args(hidden=4).hidden)")
    command, env = [sys.executable, "train.py", "--hidden", "5"], {**os.environ, "IPYTHONDIR": str(Path.cwd())}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.stdout.splitlines() == ["handlers 0 30", "hidden 5", "cell 4", "run 6"], done.stderr


def test_a_spawned_worker_does_not_empty_the_log():
    script = """
        import logging, multiprocessing, nbtrain
        nbtrain.args(log_file="log", log_mode="overwrite")
        logging.info(__name__)
        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process()
            worker.start()
            worker.join()
    """
    Path("train.py").write_text(textwrap.dedent(script))
    subprocess.run([sys.executable, "train.py"], check=True)
    assert messages(Path("log").read_text()) == ["__main__", "__mp_main__"]


def test_lr_find_writes_nothing_to_the_log():
    args("--log-file train.log")
    assert len(make_trainer().lr_find(batches(), high=0.1, steps=12).losses) == 12
    assert Path("train.log").read_text() == ""
