"""The model stays or moves as it is told, and all state comes back where it was."""

import pickle
from collections import deque
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from meters import HOME, lacking, simulated
from support import DEVICE, PauseAt, assert_same, batches, learned, make_trainer, numbers
from torch import nn
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from nbtrain import Batches, Callback, StepError, Trainer, accuracy, load_checkpoint, one_cycle
from nbtrain.base import rng
from nbtrain.base.tree import leaves
from nbtrain.callbacks import EMA, LayerStats, Rewind
from nbtrain.metrics import WholeSet
from nbtrain.parallel.wire import pack
from nbtrain.testing import toy_data, toy_model


class Memory(Callback):
    """Adds to tensors on the device and on the CPU, which fails if either is in the other place."""

    def __init__(self):
        self.kept = {"mean": None, "recent": deque(maxlen=3), "labels": torch.zeros(3)}

    def after_outputs(self, state, outputs):
        if state.training:
            kept, mean = self.kept, outputs.detach().mean(0)
            kept["mean"] = mean if kept["mean"] is None else kept["mean"] + mean
            kept["recent"].append(torch.stack([mean, *kept["recent"]]).mean(0))
            kept["labels"] = kept["labels"] + F.one_hot(state.targets.cpu(), 3).sum(0)

    def state_dict(self):
        return self.kept

    def load_state_dict(self, state):
        self.kept = state


class Sums:
    def reset(self):
        self.scores, self.labels = [], torch.zeros(3)

    def update(self, outputs, targets):
        self.scores.append(torch.stack([outputs.mean(0), *self.scores]).mean(0))
        self.labels = self.labels + F.one_hot(targets.cpu(), 3).sum(0)

    def compute(self):
        return self.scores[-1].sum()


class Recurrent(nn.Module):
    """Has state in a plain attribute, and more that it hands to `state_dict` itself."""

    def __init__(self):
        super().__init__()
        self.body, self.hidden, self.drift = toy_model(), None, None

    def forward(self, inputs):
        outputs = self.body(inputs) + sum(0.1 * each for each in (self.hidden, self.drift) if each is not None)
        if self.training:
            self.hidden, self.drift = outputs.detach().mean(0), outputs.detach().std(0)
        return outputs

    def get_extra_state(self):
        return {"drift": self.drift}

    def set_extra_state(self, state):
        self.drift = state["drift"]


def job(device, *callbacks, **options):
    extra = {"centre": torch.zeros(3, device=device), "seen": torch.zeros(2)}

    def loss(outputs, targets):
        if torch.is_grad_enabled():
            extra.update(centre=extra["centre"] + outputs.detach().mean(0), seen=extra["seen"] + torch.ones(2))
        return F.cross_entropy(outputs - 0.01 * extra["centre"], targets)

    metrics = {"sums": Sums(), "macro": MulticlassAccuracy(3), "all": WholeSet(lambda a, b: (a == b).mean())}
    ours = [EMA(), Rewind(every=2, spike=None), LayerStats(every=2)]
    options = {"metrics": metrics, "extra_state": {"extra": extra}, "preflight": False, **options}
    trainer = make_trainer(
        Recurrent(), loss, device=device, callbacks=[memory := Memory(), *ours, *callbacks], **options
    )

    def places():
        held = {"extra": extra, "kept": {**memory.kept, "recent": list(memory.kept["recent"])}}
        held |= {"model": [trainer.model.hidden, trainer.model.drift], "optimizer": trainer.optimizer.state_dict()}
        return {path: leaf.device.type for path, leaf in leaves(held) if isinstance(leaf, torch.Tensor)}

    return trainer, places


def on_device_rate(parameters):
    return torch.optim.AdamW(parameters, torch.tensor(0.01, device=HOME), fused=True)


@pytest.mark.parametrize("optimizer", [on_device_rate, torch.optim.NAdam])
@pytest.mark.parametrize("how", ["resume()", "resume=True", "lr_find", "start="])
def test_state_comes_back_where_it_was(how, optimizer, tmp_path):
    made, fit = partial(job, DEVICE, optimizer=optimizer), {"epochs": 2, "schedule": one_cycle(cycle_momentum=False)}
    smooth, expected = made()
    run = smooth.fit(batches(), **fit)
    if how.startswith("resume"):
        trainer, places = made(PauseAt(7), dir=tmp_path if how == "resume=True" else None)
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(batches(), **fit)
        if how == "resume=True":
            trainer, places = made(PauseAt(None), dir=tmp_path, resume=True)
        assert numbers(trainer.resume() if how == "resume()" else trainer.fit(batches(), **fit)) == numbers(run)
    else:
        trainer, places = made()
        first = trainer.fit(batches(), **fit)
        trainer.lr_find(batches(), steps=10) if how == "lr_find" else trainer.fit(epochs=1)
        assert places() == expected()
        smooth.fit(epochs=1)
        trainer.fit(epochs=1, start=first.last if how == "start=" else None)
    assert places() == expected() and set(expected().values()) == {"cpu", DEVICE}
    assert_same(learned(trainer), learned(smooth))


@pytest.mark.filterwarnings("ignore:.*(exact|device)")
@pytest.mark.parametrize("before, after", [("cpu", DEVICE), (DEVICE, "cpu")])
def test_state_follows_a_run_that_moves(before, after, tmp_path):
    smooth, expected = job(after)
    smooth.fit(batches(), epochs=2)
    with pytest.raises(KeyboardInterrupt):
        job(before, PauseAt(7), dir=tmp_path)[0].fit(batches(), epochs=2)
    trainer, places = job(after, PauseAt(None), dir=tmp_path, resume=True)
    assert trainer.fit(batches(), epochs=2).status == "finished" and places() == expected()
    assert all(leaf.is_cpu for _, leaf in leaves(dict(load_checkpoint(tmp_path))) if isinstance(leaf, torch.Tensor))


def test_a_checkpoint_without_notes_gives_tensors_to_where_those_that_they_replace_are():
    def made():
        extra = {"centre": torch.zeros(3, device=HOME), "labels": []}
        return make_trainer(extra_state={"extra": extra}), extra

    (first, extra), (second, restored) = made(), made()
    extra["labels"].append(torch.ones(2))
    stored = dict(first.fit(batches(), steps=1).last)
    del stored["devices"]
    second.restore({**stored, "fit": {key: each for key, each in stored["fit"].items() if key != "devices"}})
    assert restored["centre"].device == HOME and restored["labels"][0].is_cpu


def test_the_stream_of_the_runs_gpu_follows_it_to_another():
    stored = rng.capture_on(HOME)
    expected, ours = torch.rand(3, device=HOME), stored[DEVICE][0]
    torch.manual_seed(5)
    other = rng.capture()[DEVICE][0]
    rng.restore_on(HOME, {**stored, DEVICE: [other, other, ours], "device": 2})
    assert torch.rand(3, device=HOME).equal(expected)


class Split(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 8).to(first), nn.Linear(8, 3).to(second)

    def forward(self, inputs):
        return self.second(self.first(inputs).tanh().to(self.second.weight.device))


def types_in(model):
    return [layer.weight.device.type for layer in (model.first, model.second)]


@pytest.mark.parametrize("places", [["cpu", DEVICE], [DEVICE, "cpu"], ["cpu", "cpu"], [DEVICE, DEVICE]])
@pytest.mark.parametrize("device", ["keep", "auto"])
def test_a_model_that_is_kept_or_has_a_device_map_stays_where_it_is(places, device, tmp_path):
    def made(*callbacks, **options):
        model = Split(*places)
        if device == "auto":
            model.hf_device_map = dict(zip(("first", "second"), places))
        loss, options = nn.CrossEntropyLoss(torch.ones(3)), {"clip": 1.0, "accumulate": 2, **options}
        return make_trainer(model, loss, device=device, metrics=[accuracy], callbacks=[EMA(), *callbacks], **options)

    smooth, data = made(), (batches(), batches(seed=1, shuffle=False))
    run = smooth.fit(*data, epochs=2)
    assert not [each.name for each in run.preflight.problems]
    with pytest.raises(KeyboardInterrupt):
        made(PauseAt(4), dir=tmp_path, preflight=False).fit(*data, epochs=2)
    (bumpy := made(PauseAt(None), dir=tmp_path, resume=True)).fit(*data, epochs=2)
    assert_same(learned(bumpy), learned(smooth))
    assert bumpy.predict(data[1]).shape == (40, 3)
    assert types_in(bumpy.model) == places and bumpy.device.type == places[0]


def test_auto_takes_the_accelerator_and_gathers_a_model_with_a_new_head():
    for places in (["cpu", "cpu"], [DEVICE, "cpu"]):
        trainer = Trainer(Split(*places), F.cross_entropy)
        assert trainer.device == HOME and types_in(trainer.model) == [DEVICE] * 2


def test_a_kept_model_may_be_moved_between_fits_and_its_loss_and_loss_scale_follow():
    trainer = make_trainer(loss=nn.CrossEntropyLoss(torch.ones(3)), device="keep", precision="fp16")
    scales = []
    for device in ("cpu", DEVICE, "cpu"):
        trainer.model.to(device)
        scales.append(trainer.fit(batches(), epochs=1).last["scaler"]["main"]["_growth_tracker"])
        assert trainer.device.type == device
    assert scales[0] < scales[1] < scales[2]


def test_resume_takes_back_a_model_that_was_moved_in_the_pause():
    smooth, bumpy = make_trainer(), make_trainer(callbacks=[PauseAt(2)])
    smooth.fit(batches(), epochs=1)
    with pytest.raises(KeyboardInterrupt):
        bumpy.fit(batches(), epochs=1)
    bumpy.model.cpu()
    bumpy.resume()
    assert_same(learned(bumpy), learned(smooth))


def test_auto_moves_a_new_head_to_a_body_that_has_a_device_map():
    body = nn.Linear(4, 8).to(HOME)
    body.hf_device_map = {"": DEVICE}
    trainer = make_trainer(nn.Sequential(body, nn.Linear(8, 3)), device="auto")
    assert trainer.fit(batches(), steps=1).status == "finished" and trainer.model[1].weight.device == HOME


def test_a_module_that_keeps_the_tensors_that_it_loads_gets_them_on_its_device():
    model, extra = toy_model(), MeanMetric().to(HOME)
    model[1].seen = MeanMetric()
    for metric in (model[1].seen, extra):
        metric.persistent(True)
    trainer = make_trainer(model, extra_state={"mean": extra})
    trainer.restore(trainer.fit(batches(), steps=1).last)
    assert model[1].seen.mean_value.device == extra.mean_value.device == HOME


def test_launch_sends_a_devices_tensors_to_the_receivers_device():
    model, mask = toy_model().to(HOME), torch.ones(3, device=HOME)
    model[0].bias.requires_grad, model[0].weight.is_special = False, True
    twin, tied, sent, host = pickle.loads(pack((model, model[0].weight, mask, mask.cpu()), keeps_devices=True))
    assert {each.device for each in (sent, *twin.state_dict().values())} == {HOME} and host.is_cpu
    assert tied is twin[0].weight and type(tied) is nn.Parameter and tied.is_special and not twin[0].bias.requires_grad
    assert_same(twin.state_dict(), model.state_dict())


@simulated
def test_a_device_that_lacks_what_mps_lacks(tmp_path):
    inputs, labels = (each.to(HOME) for each in toy_data(64))
    with lacking("take", torch.float64, "_fused_adamw_", "_amp_foreach_non_finite_check_and_unscale_"):
        loss, data = nn.CrossEntropyLoss(torch.ones(17)), Batches(inputs, labels, batch_size=8)
        model = nn.Sequential(toy_model(), nn.Linear(3, 17))
        metrics = {"acc": accuracy, "wide": lambda *_: torch.tensor(0.5, dtype=torch.float64)}
        run = make_trainer(model, loss, dir=tmp_path, metrics=metrics, accumulate=2).fit(
            data, batches(seed=1, shuffle=False), epochs=2
        )
    assert run.status == "finished" and not [each for each in run.preflight if each.error]


@simulated
def test_bf16_is_not_advised_on_a_card_that_emulates_it(monkeypatch):
    def hungry(outputs, targets):
        raise torch.OutOfMemoryError("out of memory")

    for is_native, advice in ((True, "bf16"), (False, "fp16")):
        answer = partial(lambda is_native, including_emulation=True: is_native or including_emulation, is_native)
        monkeypatch.setattr(torch.sim, "is_bf16_supported", answer, raising=False)
        with pytest.raises(StepError, match=f'precision="{advice}"'):
            make_trainer(loss=hungry, preflight=False).fit(batches(), steps=1)
    with pytest.warns(UserWarning, match="only emulates bfloat16"):
        make_trainer(precision="bf16")
