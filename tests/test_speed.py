"""What makes a step quick changes no result. Nothing here is timed: that is for `make bench`."""

import shutil
import warnings

import pytest
import torch
import torch.nn.functional as F
from crowd import assert_close, both, net, rows, sgd_trainer, weights
from forking import on_ranks
from support import PauseAt, assert_same, batches, learned, make_trainer, numbers
from torch import nn

from nbtrain import (
    Batches,
    Checkpoints,
    ConfigError,
    DebugCallback,
    Every,
    NonFiniteError,
    StepError,
    load_checkpoint,
    one_cycle,
)
from nbtrain.callbacks import ActivationPenalty
from nbtrain.testing import toy_data, toy_model


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("options", [{}, {"maximize": True, "weight_decay": 0}, {"amsgrad": True}])
def test_the_default_optimizer_gives_the_bits_of_a_plain_fused_loop(options, dtype):
    data = [(inputs.to(dtype), labels) for inputs, labels in batches(shuffle=False)]
    ours, theirs = (toy_model().to(dtype) for _ in range(2))
    for model in (ours, theirs):
        model[0].bias.requires_grad = False
    trainer = make_trainer(ours, lr={"0": 0.01, "*": 0.02}, optimizer_args=options, preflight=False)
    heard = []
    trainer.optimizer.register_step_post_hook(lambda *_: heard.append(1))
    trainer.fit(data, epochs=2, schedule=one_cycle())

    groups = [{"params": theirs[0].parameters(), "lr": 0.01}, {"params": theirs[1:].parameters(), "lr": 0.02}]
    schedule = one_cycle()(optimizer := torch.optim.AdamW(groups, fused=True, **options), 10)
    torch.manual_seed(0)
    for step, (inputs, labels) in enumerate(data * 2):
        F.cross_entropy(theirs(inputs), labels).backward()
        optimizer.step(), optimizer.zero_grad(), step < 9 and schedule.step()
    assert_same(ours.state_dict(), theirs.state_dict())
    assert len(heard) == 10


def test_an_overflow_is_never_saved_though_the_writer_is_the_one_to_look(tmp_path):
    def overflow(state):
        if state.step == 3:
            next(iter(state.optimizer.state.values()))["exp_avg_sq"][0] = torch.inf

    callbacks = [DebugCallback("after_step", overflow), Checkpoints(Every(steps=1))]
    with pytest.raises(NonFiniteError, match="optimizer state"):
        make_trainer(dir=tmp_path, callbacks=callbacks).fit(batches(160), epochs=1)
    assert load_checkpoint(tmp_path).step == 2


class Noting:
    """A back end that runs graphs as they are, and counts."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = self.calls = 0

    def __call__(self, graph, inputs):
        self.graphs += 1

        def run(*arguments):
            self.calls += 1
            return graph(*arguments)

        return run


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = toy_model()

    def forward(self, inputs, labels):
        return {"loss": F.cross_entropy(self.body(inputs), labels)}


@pytest.mark.parametrize("form", ["loss", "step", "own loss"])
def test_each_training_batch_and_no_other_runs_compiled(form, tmp_path):
    def fitted(folder, **options):
        model, data = toy_model(), batches(44)
        if form == "own loss":
            model, data = OwnLoss(), Batches(dict(zip(("inputs", "labels"), toy_data(44))), batch_size=8)
        step = (lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])) if form == "step" else None
        check = DebugCallback("on_batch_end", lambda state: seen.add(state.model is model))
        loss = F.cross_entropy if form == "loss" else None
        run = make_trainer(model, loss, step=step, dir=folder, callbacks=[check], **options).fit(data, data, epochs=2)
        assert run.preflight["training_step"].status == "passed"
        return dict(run.last["model"]), numbers(run)

    backend, seen = Noting(), set()
    with warnings.catch_warnings(action="ignore"):
        assert_same(fitted(tmp_path / "compiled", compile={"backend": backend}), fitted(tmp_path / "eager"))
    assert (backend.graphs, backend.calls, seen) == (2, 12, {True})


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_the_real_compiler_resumes_exactly_and_blames_the_sample(tmp_path):
    def fitted(folder, pause=None):
        torch.compiler.reset()
        trainer = make_trainer(compile=True, dir=folder, resume=True, callbacks=[PauseAt(pause)])
        return trainer, trainer.fit(batches(40), epochs=3)

    smooth, run = fitted(tmp_path / "smooth")
    with pytest.raises(KeyboardInterrupt):
        fitted(tmp_path / "bumpy", 7)
    bumpy, resumed = fitted(tmp_path / "bumpy")
    assert_same((learned(bumpy), numbers(resumed)), (learned(smooth), numbers(run)))

    (inputs, labels), before = toy_data(40), learned(bumpy)
    inputs[5, 0] = torch.nan
    bumpy._fitter.gate.is_on = False
    with pytest.raises(NonFiniteError) as caught:
        bumpy.fit(Batches(inputs, labels, batch_size=8), epochs=1)
    assert (caught.value.samples, caught.value.where) == ([5], "input")
    assert_same(learned(bumpy), before)


class Logs(nn.Module):
    def forward(self, hidden):
        return hidden.log()


def test_blame_finds_the_layer_in_a_compiled_model():
    with pytest.raises(NonFiniteError) as caught:
        make_trainer(net(Logs()), compile={"backend": "aot_eager"}, preflight=False).fit(batches(), epochs=1)
    assert caught.value.where == "2"


def test_a_callbacks_hooks_are_not_lost_on_a_compiled_model():
    ends = []
    for options in ({}, {"compile": {"backend": Noting()}}):
        (trainer := make_trainer(**options)).fit(batches(), epochs=1)
        trainer.fit(epochs=1, callbacks=[ActivationPenalty("0", l2=0.1)])
        ends.append(learned(trainer))
    assert_same(*ends)


def test_many_shapes_share_one_graph_and_say_so():
    data, backend = [toy_data(count) for count in range(5, 17)], Noting()
    with pytest.warns(UserWarning, match="vary in shape"):
        make_trainer(compile={"backend": backend}).fit(data, epochs=1)
    assert (backend.graphs, backend.calls) == (3, 12)


def test_the_compilers_troubles_are_named():
    for wrong in ("yes", {"backend": "none such"}, {"speed": 11}):
        with pytest.raises(ConfigError, match="compile="):
            make_trainer(compile=wrong)
    with pytest.raises(StepError, match="compile=False"):
        make_trainer(compile={"backend": lambda graph, inputs: 1 / 0}).fit(batches(), epochs=1)


class Residual(nn.Linear):
    def __init__(self):
        torch.manual_seed(1)
        super().__init__(16, 16)

    def forward(self, hidden):
        return hidden + super().forward(hidden).tanh()


@both
def test_compiled_ranks_match_one_eager_process(parallel):
    def program(backend):
        options = {"compile": bool(backend) and {"backend": backend}, "accumulate": 2, "preflight": False}
        trainer = sgd_trainer(parallel, net(Residual()), **options)
        trainer.fit(rows(48), epochs=1)
        return weights(trainer), backend and backend.calls

    compiled, calls = on_ranks(lambda: program(Noting()))[0]
    assert_close(compiled, program(None)[0])
    assert calls >= 4
