"""Every private call of torch has a public fallback. The same programs run both ways, and must agree."""

import math
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import forking
import pytest
import torch
from support import PauseAt, assert_same, batches, learned, loader, make_trainer
from torch import nn

from nbtrain import Batches, NonFiniteError, load_checkpoint
from nbtrain.base import compat
from nbtrain.callbacks import EMA, Freeze, LayerStats
from nbtrain.testing import toy_data, toy_model


def paused_and_resumed():
    """A fused AdamW, uneven accumulation, class weights, a schedule, all global streams, and the preflight."""
    loss, folder = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])), tempfile.TemporaryDirectory()
    for pause in ([PauseAt(2, "after_backward", ValueError)], []):
        callbacks = [EMA(0.9), LayerStats(), Freeze("0"), *pause]
        trainer = make_trainer(None, loss, accumulate=2, callbacks=callbacks, dir=folder.name, resume=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR
        with suppress(Exception if pause else ()):
            run = trainer.fit(loader(44), batches(seed=1), epochs=2, schedule=schedule)
    folder.cleanup()
    return learned(trainer), [(each.name, str(each.status)) for each in run.preflight]


def first_step_skipped():
    inputs, labels = toy_data(24)
    inputs[3] = math.nan
    trainer = make_trainer(on_nonfinite="skip", preflight=False)
    with warnings.catch_warnings(action="error"):  # the scheduler steps before its optimizer has
        schedule = partial(torch.optim.lr_scheduler.CosineAnnealingLR, eta_min=0)
        run = trainer.fit(Batches(inputs, labels, batch_size=8), epochs=1, schedule=schedule)
    return learned(trainer), run.events[0]["message"].splitlines()[0]


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def blamed():
    with pytest.raises(NonFiniteError) as caught:
        make_trainer(nn.Sequential(nn.Linear(4, 3), Root()), preflight=False).fit(batches(), epochs=1)
    return caught.value.where


def clipped_by_its_step():
    """The preflight takes back what a step does to weights that are too large to copy beforehand."""

    def step(model, batch):
        model.weight.data.clamp_(-0.01, 0.01)
        return model(batch[0]).mean()

    model = nn.Linear(4, 2**22 + 1, bias=False)
    before = model.weight.detach().clone()
    make_trainer(model, None, step=step).check(Batches(*toy_data(2), batch_size=1))
    return torch.equal(model.weight, before)


def single_calls():
    layer, weights = nn.Linear(2, 2), torch.ones(3)
    tables, version = compat.forward_hooks(layer), compat.version_of(weights)
    layer.register_forward_hook(print)
    weights[0] = 2
    with compat.version_kept(weights), compat.eagerly():
        values = compat.sparse_values(weights.to_sparse())
    return list(map(len, tables)), version != compat.version_of(weights), values, compat.may_be_view(weights[:1])


def on_a_rank(parallel, folder):
    """A step is given up between two of its batches, and taken again."""
    pause = PauseAt(1, "on_batch_end", ValueError)
    pause.on_batch_end = lambda state: None if state.settled else pause._strike(state)
    trainer = make_trainer(toy_model(), parallel=parallel, accumulate=2, dir=folder, callbacks=[pause])
    with suppress(Exception):
        trainer.fit(batches(96), epochs=1)
    assert trainer.resume().status == "finished"


def on_two_ranks(parallel):
    with tempfile.TemporaryDirectory() as folder:
        forking.on_ranks(on_a_rank, parallel, folder)
        return dict(load_checkpoint(folder)["model"])


PROGRAMS = {kind: partial(on_two_ranks, kind) for kind in ("ddp", "fsdp")[: 1 + forking.SHARDS_ON_CPU]}
PROGRAMS |= {each.__name__: each for each in (paused_and_resumed, first_step_skipped, blamed, clipped_by_its_step)}
PROGRAMS |= {"single_calls": single_calls}


def test_the_public_ways_give_the_same_results(tmp_path):
    environment = {**os.environ, "NBTRAIN_PUBLIC_TORCH": "1"}
    with subprocess.Popen([sys.executable, __file__, tmp_path / "results"], env=environment) as other:
        private = {name: program() for name, program in PROGRAMS.items()}
    assert other.returncode == 0
    public = pickle.loads((tmp_path / "results").read_bytes())
    if forking.SHARDS_ON_CPU:  # the batches' gradients are reduced one by one, and so are summed in another order
        torch.testing.assert_close(public.pop("fsdp"), private.pop("fsdp"), atol=2e-3, rtol=0)
    assert_same(public, private)
    assert compat.CAN_DISPATCH and private["blamed"] == "1" and private["clipped_by_its_step"]


if __name__ == "__main__":
    assert compat.IS_PUBLIC_ONLY and not compat.CAN_DISPATCH
    import torch._dynamo  # once, rather than in each rank

    forking.CONTEXT = multiprocessing.get_context("fork")  # the ranks come first, before anything is computed here
    Path(sys.argv[1]).write_bytes(pickle.dumps({name: program() for name, program in PROGRAMS.items()}))
