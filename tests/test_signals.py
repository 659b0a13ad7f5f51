"""Real processes, really killed."""

import os
import resource
import signal
import time
import weakref

import pytest
import torch
from forking import Child
from support import assert_same, loader, make_trainer, numbers, wait_for_saves

from nbtrain import Callback, CheckpointError, Checkpoints, Every, load_checkpoint, load_run, one_cycle


class Strike(Callback):
    def __init__(self, how):
        self.how, self.is_armed = how, how is not None

    def on_backward_begin(self, state):
        if self.is_armed and state.step == 7:
            self.is_armed = False
            self.how(state)


def script(folder, how=None, resumes_itself=False):
    torch.set_num_threads(1)
    handlers = {number: signal.signal(number, print) for number in (signal.SIGINT, signal.SIGTERM)}
    saving = [Checkpoints(Every(steps=2))] if folder else []
    trainer = make_trainer(dir=folder, resume=bool(folder), callbacks=[Strike(how), saving], preflight=False)
    try:
        return trainer.fit(loader(num_workers=2), loader(seed=1), epochs=3, schedule=one_cycle())
    except KeyboardInterrupt as interrupt:
        if not resumes_itself:
            raise
        assert interrupt.run.last.step == 8
        return trainer.resume()
    finally:
        assert all(signal.signal(number, handler) is print for number, handler in handlers.items())


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smooth")
    assert Child(script, folder).wait() == 0
    return load_run(folder)


def finishes_exactly(folder, expected):
    child = Child(script, folder)
    assert child.wait() == 0 and "Warning" not in child.output, child.output
    run = load_run(folder)
    assert_same(run.last["model"], expected.last["model"])
    assert numbers(run) == numbers(expected) and not list(folder.rglob("*.partial"))
    assert sorted(path.name for path in run.dir.iterdir()) == sorted(path.name for path in expected.dir.iterdir())


def send_to_group(number):
    """From another process, as a terminal or a scheduler would, to the fit and its workers."""
    group, (gate, opener) = os.getpgid(0), os.pipe()
    if not (sender := os.fork()):
        os.setpgid(0, 0)
        os.read(gate, 1)  # until the fit is past its after-fork hooks, whose exceptions Python drops
        os.killpg(group, number)
        os._exit(0)
    os.write(opener, b"!")
    os.waitpid(sender, 0)
    time.sleep(0.1)  # for a worker to die of it, if it is going to


def ctrl_c(state):
    send_to_group(signal.SIGINT)


def ctrl_c_twice(state):
    ctrl_c(state)
    ctrl_c(state)
    raise AssertionError("the second interrupt did not interrupt")


def second_ctrl_c_is_dropped(state):
    ctrl_c(state)
    weakref.finalize(set(), signal.raise_signal, signal.SIGINT)


def third_ctrl_c(state):
    second_ctrl_c_is_dropped(state)
    ctrl_c(state)
    raise AssertionError("the third interrupt did not interrupt")


def terminate(state):
    send_to_group(signal.SIGTERM)


def die_in_the_next_save(state):
    wait_for_saves()

    def half_a_save(contents, file):
        file.write(b"PK" * 10_000)
        os.kill(os.getpid(), signal.SIGKILL)

    torch.save = half_a_save


def die_before_the_ledger(state):
    from nbtrain.checkpoint.disk import Ledger

    wait_for_saves()
    Ledger.add = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def limit_file_size(state):
    wait_for_saves()
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


@pytest.mark.parametrize(
    "how, code, words, saved, status",
    [
        (ctrl_c, 1, "KeyboardInterrupt: fit-1 interrupted at step 8", 8, "interrupted"),
        (ctrl_c_twice, 1, "KeyboardInterrupt: fit-1 interrupted at step 7", 7, "interrupted"),
        (second_ctrl_c_is_dropped, 1, "Exception ignored", 8, "interrupted"),
        (third_ctrl_c, 1, "KeyboardInterrupt: fit-1 interrupted at step 7", 7, "interrupted"),
        (terminate, 143, "", 8, "interrupted"),
        (die_in_the_next_save, -9, "", 6, "interrupted"),
        (die_before_the_ledger, -9, "", 8, "interrupted"),
        (limit_file_size, 1, "CheckpointError: Could not write", 6, "failed"),
    ],
)
def test_any_death_resumes_exactly(tmp_path, expected, how, code, words, saved, status):
    child = Child(script, tmp_path, how)
    assert child.wait() == code and words in child.output, child.output
    assert load_checkpoint(tmp_path)["step"] == saved and load_run(tmp_path).status == status
    finishes_exactly(tmp_path, expected)  # at once: the killed one's workers may still be alive


def pause_and_resume(file):
    torch.save(script(None, ctrl_c, resumes_itself=True).last["model"], file)


def test_resume_after_ctrl_c_without_a_folder(tmp_path, expected):
    child = Child(pause_and_resume, tmp_path / "model.pt")
    assert child.wait() == 0, child.output
    assert_same(torch.load(tmp_path / "model.pt"), expected.last["model"])


def test_a_folder_with_no_run_is_an_error(tmp_path):
    for load in (load_run, load_checkpoint):
        with pytest.raises(CheckpointError, match=str(tmp_path)):
            load(tmp_path)
