"""Each callback in the library, against the loop that one would write."""

import copy
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, PauseAt, assert_same, batches, learned, make_trainer
from torch import nn
from torch.optim import swa_utils
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, OneCycleLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, TensorDataset

from nbtrain import (
    Best,
    Callback,
    ConfigError,
    DebugCallback,
    EarlyStopping,
    Every,
    NonFiniteError,
    cosine,
    load_run,
    testing,
)
from nbtrain.base.tree import to_device
from nbtrain.callbacks import (
    EMA,
    SWA,
    ActivationPenalty,
    ClipValue,
    ConstantWarmup,
    EpochSchedule,
    Freeze,
    LinearWarmup,
    Mixup,
    Penalty,
    Recompute,
    ReduceOnPlateau,
    Rewind,
    SystemUse,
    TensorBoard,
    Unfreeze,
    WeightPenalty,
    freeze,
)
from nbtrain.testing import toy_data

DATA, VALID = to_device((list(batches(32, shuffle=False)), [toy_data(32, seed=1)]), torch.device(DEVICE))


def toy_model(seed=0):
    return testing.toy_model(seed).to(DEVICE)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def trainer_for(*callbacks, model=None, loss=F.cross_entropy, **options):
    model = toy_model() if model is None else model
    return make_trainer(model, loss, sgd(model), callbacks=callbacks, preflight=False, **options)


def fitted(*callbacks, epochs=4, **options):
    trainer = trainer_for(*callbacks, **options)
    trainer.fit(DATA, VALID, epochs=epochs)
    return trainer.model


def nothing(*_):
    pass


def plain(model=None, optimizer=None, loss=None, before_step=nothing, after_step=nothing, after_epoch=nothing):
    model = toy_model() if model is None else model
    optimizer = optimizer or sgd(model)
    torch.manual_seed(0)
    for epoch in range(1, 5):
        for inputs, targets in DATA:
            (loss(model, inputs, targets) if loss else F.cross_entropy(model(inputs), targets)).backward()
            before_step(model)
            optimizer.step()
            optimizer.zero_grad()
            after_step(model)
        after_epoch(epoch)
    return model


def same(one, other):
    assert_same(dict(one.state_dict()), dict(other.state_dict()))


def valid_loss(model):
    return F.cross_entropy(copy.deepcopy(model).eval()(VALID[0][0]), VALID[0][1]).item()


def simple():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 3)).to(DEVICE)


class Stream:
    def __iter__(self):
        return iter(DATA)


# Rates


def test_warm_up_is_torch_s_and_counts_steps_only():
    optimizer = sgd(model := toy_model())
    rising = LinearLR(optimizer, 1 / 6, total_iters=5)
    expected = plain(model, optimizer, after_step=lambda _: rising.step())
    torch.testing.assert_close(fitted(LinearWarmup(6)).state_dict(), expected.state_dict())
    run = trainer_for(LinearWarmup(4), accumulate=2).fit(DATA, VALID, steps=5, valid_every=Every(steps=1))
    assert run.history["step/lr"][:] == pytest.approx([0.025, 0.05, 0.075, 0.1, 0.1])


def test_warm_up_multiplies_a_schedule_and_a_fit_s_own_starts_with_it():
    trainer = trainer_for()
    alone = trainer.fit(DATA, steps=4, schedule=cosine()).history["step/lr"]
    both = trainer.fit(steps=4, schedule=cosine(), callbacks=[ConstantWarmup(2, 0.5)]).history["step/lr"]
    assert both == [alone[0] / 2, alone[1] / 2, *alone[2:]]


SCHEDULERS = {
    "steps": lambda optimizer, epochs=None: StepLR(optimizer, 2, 0.5),
    "cosine": CosineAnnealingLR,
    "with momentum": lambda optimizer, epochs: OneCycleLR(optimizer, 0.1, epochs, pct_start=0.5),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_by_epoch(name):
    optimizer = sgd(model := toy_model())
    scheduler = SCHEDULERS[name](optimizer, 4)
    trainer = trainer_for(EpochSchedule(SCHEDULERS[name]))
    first = trainer.fit(DATA, VALID, epochs=4)
    same(trainer.model, plain(model, optimizer, after_epoch=lambda _: scheduler.step()))
    assert trainer.fit(epochs=4).history["step/lr"] == first.history["step/lr"]
    assert trainer.fit(epochs=4, start=first.best).history["step/lr"] == first.history["step/lr"]
    assert [trainer.optimizer.param_groups[0][key] for key in ("lr", "momentum")] == [0.1, 0.9]


def test_a_scheduler_instance_goes_on_in_the_next_fit():
    trainer = trainer_for()
    by_epoch = EpochSchedule(StepLR(trainer.optimizer, 1, 0.5))
    rates = [trainer.fit(DATA, epochs=2, callbacks=[by_epoch]).history["step/lr"][::4] for _ in range(2)]
    assert rates == [[0.1, 0.05], [0.025, 0.0125]] and trainer.optimizer.param_groups[0]["lr"] == 0.1


def test_a_scheduler_by_epoch_stretches_with_the_budget(tmp_path):
    def rates(epochs, **options):
        return trainer_for(EpochSchedule(CosineAnnealingLR), **options).fit(DATA, epochs=epochs).history["step/lr"]

    rates(2, dir=tmp_path)
    assert rates(4, dir=tmp_path, resume=True)[8:] == rates(4)[8:]


@pytest.mark.parametrize("options", [{"patience": 0}, {"patience": 1, "cooldown": 1}])
def test_a_plateau_is_torch_s(options):
    trainer = trainer_for(ReduceOnPlateau(factor=0.5, min_delta=0.1, floor=0.2, **options))
    run = trainer.fit(DATA, VALID, epochs=10)
    optimizer, expected = sgd(toy_model()), []
    judge = ReduceLROnPlateau(optimizer, factor=0.5, threshold=0.1, threshold_mode="abs", min_lr=0.02, **options)
    for loss in run.history["valid/loss"]:
        expected.append(optimizer.param_groups[0]["lr"])
        judge.step(loss)
    assert run.history["step/lr"][::4] == pytest.approx(expected) and expected[-1] < 0.05
    assert trainer.fit(epochs=1).history["step/lr"][0] == 0.1


def test_a_plateau_without_validation():
    run = trainer_for(ReduceOnPlateau("train/loss", 0.5, patience=0, min_delta=9)).fit(DATA, epochs=4)
    assert run.history["step/lr"][::4] == [0.1, 0.1, 0.05, 0.025]


# Gradients


def test_clipping_by_value_then_by_norm():
    def clip(model):
        nn.utils.clip_grad_value_(model.parameters(), 0.05)
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)

    same(fitted(ClipValue(0.05), clip=0.2), plain(before_step=clip))


@pytest.mark.cpu_only
def test_clipping_sparse_gradients():
    model = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    trainer = make_trainer(model, None, torch.optim.SGD, lr=1.0, step=lambda model, batch: model(batch).sum())
    trainer.fit([torch.tensor([0, 0, 0, 1])], steps=1, callbacks=[ClipValue(2)])
    assert model.weight.flatten().tolist() == [-2, -1, 0]


# Averaging


def test_ema_is_torch_s():
    model, scores = toy_model(), []
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8), use_buffers=True)
    plain(model, after_step=average.update_parameters, after_epoch=lambda _: scores.append(valid_loss(average.module)))
    average.module[1].num_batches_tracked = model[1].num_batches_tracked
    trainer = trainer_for(EMA(0.8, warmup=False))
    run = trainer.fit(DATA, VALID, epochs=4)
    same(trainer.model, average.module)
    assert run.history["valid/loss"] == scores


def test_ema_warms_up_and_is_wide_enough_for_bf16():
    model, average, seen = simple().bfloat16(), None, []
    look = DebugCallback("after_step", lambda state: seen.append(state.model[0].weight.detach().float()))
    trainer_for(EMA(), look, model=model).fit([(x.bfloat16(), y) for x, y in DATA], epochs=4)
    for count, weight in enumerate(seen):
        average = weight if average is None else average.lerp(weight, 9 / (10 + count))
    torch.testing.assert_close(model[0].weight, average.bfloat16())


@pytest.mark.parametrize("data", [DATA, Stream()])
def test_swa_is_torch_s(data):
    model = toy_model()
    optimizer, average = sgd(model), swa_utils.AveragedModel(model)

    def after_epoch(epoch):
        optimizer.param_groups[0]["lr"] = 0.05
        if epoch > 1:
            average.update_parameters(model)

    plain(model, optimizer, after_epoch=after_epoch)
    swa_utils.update_bn(DATA, average)
    average.module[1].num_batches_tracked = model[1].num_batches_tracked
    trainer = trainer_for(SWA(0.25, lr=0.05, when=Every(steps=4) if data is not DATA else None))
    run = trainer.fit(data, VALID, steps=16)
    torch.testing.assert_close(trainer.model.state_dict(), average.module.state_dict())
    assert run.history["valid/loss"][-1] == pytest.approx(valid_loss(average.module))


def test_swa_finds_the_ends_of_epochs_of_unknown_length():
    known, unknown = (trainer_for(SWA(0)) for _ in range(2))
    known.fit(DATA, epochs=3), unknown.fit(Stream(), epochs=3)
    same(known.model, unknown.model)


def test_swa_refreshes_through_batch_hooks_and_spares_frozen_norms():
    class Shift(Callback):
        def on_batch_begin(self, state, batch):
            return {"input": batch[0] + 10, "labels": batch[1]}

    model = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    fitted(SWA(0.5), Shift(), Freeze("1"), model=model)
    torch.testing.assert_close(model[0].running_mean.cpu(), toy_data(32)[0].mean(0) + 10)
    same(model[1], nn.BatchNorm1d(4))


def test_refreshing_in_mid_epoch_leaves_a_loader_with_workers_alone():
    def losses(*callbacks):
        data = DataLoader(TensorDataset(*toy_data(32)), 8, shuffle=True, num_workers=1, persistent_workers=True)
        return trainer_for(*callbacks).fit(data, VALID, steps=6, valid_every=Every(steps=3)).history["step/loss"]

    assert losses(EMA(refresh=2)) == losses()


@pytest.mark.parametrize("make", [partial(EMA, 0.8), partial(SWA, 0)])
@pytest.mark.parametrize("on_disk", [False, True])
def test_the_best_checkpoint_holds_the_average_that_was_scored(make, on_disk, tmp_path):
    cuts = [PauseAt(step, "on_valid_end") for step in (4, 8, 12)]
    trainer = trainer_for(make(), *cuts, dir=tmp_path if on_disk else None)
    for go_on in (partial(trainer.fit, DATA, VALID, epochs=4), trainer.resume, trainer.resume):
        with pytest.raises(KeyboardInterrupt):
            go_on()
        paused, model = trainer.runs[-1], toy_model()
        model.load_state_dict(paused.best["model"])
        assert valid_loss(model) == min(paused.history["valid/loss"])
    run = trainer.resume()
    for checkpoint, score in [(run.best, min(run.history["valid/loss"])), (run.last, run.history["valid/loss"][-1])]:
        model.load_state_dict(checkpoint["model"])
        assert valid_loss(model) == score
    assert not on_disk or load_run(tmp_path).best == run.best


def test_a_fit_from_the_best_checkpoint_goes_on_from_the_trained_weights():
    trainer = trainer_for(EMA(0.8), monitor=Best("valid/loss", mode="max"))
    first = trainer.fit(DATA, VALID, epochs=4)
    expected = learned(trainer)
    assert first.best.epoch < 4
    trainer.fit(epochs=4 - first.best.epoch, start=first.best)
    assert_same(learned(trainer), expected)


def test_weights_that_were_replaced_between_fits_stay():
    trainer = trainer_for(EMA(0.8))
    trainer.fit(DATA, epochs=1)
    trainer.model.load_state_dict(toy_model(seed=5).state_dict())
    check = DebugCallback("on_epoch_begin", lambda state: same(state.model, toy_model(seed=5)))
    assert trainer.fit(epochs=1, callbacks=[check]).status == "finished"


def test_early_stopping_restores_the_best_average():
    trainer = trainer_for(EarlyStopping(patience=2, restore_best=True), EMA(0.5))
    run = trainer.fit(DATA, VALID, epochs=50)
    assert run.status == "stopped" and valid_loss(trainer.model) == min(run.history["valid/loss"])


def test_averaging_follows_gradual_unfreezing():
    model = simple()
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
    look = DebugCallback("after_step", lambda state: average.update_parameters(state.model))
    same(fitted(EMA(0.8, warmup=False), Unfreeze("0", epochs=2), look, model=model), average.module)


def test_an_average_does_not_keep_what_a_rewind_threw_away():
    def spoil(state):
        if state.step == 10:
            state.model[4].weight.data.mul_(1e6)

    trainer = trainer_for(EMA(0.9), Rewind(every=2), DebugCallback("after_step", spoil))
    run = trainer.fit(DATA, VALID, epochs=4)
    assert "rewind" in [event["kind"] for event in run.events] and trainer.model[4].weight.abs().max() < 10


def test_swa_says_when_it_had_nothing_to_average():
    with pytest.warns(UserWarning, match="nothing to average"):
        trainer_for(SWA()).fit(DATA, steps=3)


# Regularisers


@pytest.mark.parametrize("loss", [F.cross_entropy, nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), label_smoothing=0.1)])
def test_mixup(loss):
    def mixed(model, inputs, targets):
        share, order = torch.distributions.Beta(0.4, 0.4).sample().item(), torch.randperm(len(inputs))
        share = max(share, 1 - share)
        outputs = model(share * inputs + (1 - share) * inputs[order])
        return share * loss(outputs, targets) + (1 - share) * loss(outputs, targets[order]) + size(model)

    def size(model):
        return model[0].weight.square().mean()

    same(fitted(Penalty(size), Mixup(), loss=loss), plain(loss=mixed))


def test_mixup_with_a_step_or_a_mapping_and_not_in_validation():
    def step(model, batch):
        outputs = model(batch[0])
        return {"loss": F.cross_entropy(outputs, batch[1]), "outputs": outputs}

    expected, by_name = fitted(Mixup()), trainer_for(Mixup())
    same(fitted(Mixup(loss=F.cross_entropy), loss=None, step=step), expected)
    run = by_name.fit([{"input": x, "labels": y} for x, y in DATA], VALID, epochs=4)
    same(by_name.model, expected)
    assert run.history["valid/loss"][-1] == valid_loss(expected)


def test_penalties_carry_gradient_and_stay_out_of_validation():
    def penalised(model, inputs, targets):
        hidden = model[0](inputs)
        loss = F.cross_entropy(model[2](hidden.relu()), targets) + 0.02 * hidden.square().sum(1).mean()
        return (
            loss
            + 0.01 * model[2].weight.abs().sum()
            + 0.03 * (model[0].weight.square().sum() + model[2].weight.square().sum())
        )

    trainer = trainer_for(
        ActivationPenalty("0", l2=0.02), WeightPenalty("2", l1=0.01), WeightPenalty(l2=0.03), model=simple()
    )
    run = trainer.fit(DATA, VALID, epochs=4)
    torch.testing.assert_close(trainer.model.state_dict(), plain(simple(), loss=penalised).state_dict())
    assert run.history["valid/loss"][-1] == valid_loss(trainer.model) and "valid/penalty" not in run.history
    assert 0 < run.history["train/penalty"][-1] < run.history["train/loss"][-1]
    assert not trainer.model[0]._forward_hooks


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    "make",
    [
        partial(WeightPenalty, l1=0.1),
        partial(ActivationPenalty, "1", l1=0.1),
        partial(ClipValue, 0.05),
        partial(EMA, 0.5),
    ],
)
def test_accumulation_is_one_large_batch(make, reduction):
    inputs, targets = toy_data(12)
    options = {"loss": nn.CrossEntropyLoss(reduction=reduction), "clip": 50.0}
    small, large = (trainer_for(make(), model=simple(), accumulate=n, **options) for n in (3, 1))
    small.fit(list(zip(inputs.split([2, 7, 3]), targets.split([2, 7, 3]))), steps=3)
    large.fit([(inputs, targets)], steps=3)
    torch.testing.assert_close(small.model.state_dict(), large.model.state_dict())


@pytest.mark.parametrize("make", [partial(WeightPenalty, l2=1.0), partial(ActivationPenalty, "0", l2=1.0)])
def test_lr_find_sees_a_penalty(make):
    trainer = trainer_for(make())
    assert trainer.lr_find(DATA, steps=10).losses[0] == trainer.fit(DATA, steps=1).history["step/loss"][0] > 3


def test_the_guard_checks_a_penalty():
    with pytest.raises(NonFiniteError):
        fitted(Penalty(lambda model: (model[0].weight * 0).sum().sqrt()), model=(model := toy_model()))
    same(model, toy_model())


def test_a_penalty_on_a_module_that_never_runs_is_reported():
    model = simple()
    model[0].spare = nn.ReLU()
    with pytest.warns(UserWarning, match="never ran"):
        fitted(ActivationPenalty("0.spare", l1=1), model=model)


# Fine-tuning


def test_gradual_unfreezing():
    def after_epoch(epoch):
        if epoch < 3:
            model[2 - epoch].requires_grad_().train()

    model = toy_model()
    model[:2].requires_grad_(False).eval()
    expected = plain(model, after_epoch=after_epoch)
    same(fitted(Unfreeze("1", "0")), expected)
    same(fitted(Unfreeze("1", "0", steps=4)), expected)
    freeze(arrived := toy_model(), "0", "1")
    same(fitted(Unfreeze(["1.weight", "1.bias"], "0"), model=arrived), expected)
    assert not arrived[0].weight.requires_grad


def test_frozen_norms_rest_and_dropout_does_not():
    body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False), nn.Dropout())
    before, modes = copy.deepcopy(body), set()
    look = DebugCallback("after_step", lambda state: modes.add((body[1].training, body[2].training)))
    fitted(Freeze("0"), look, model=nn.Sequential(body, nn.Linear(4, 3)))
    same(body, before)
    assert modes == {(False, True)} and body[1].training


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("names", [[""], ["*"], ["", "1"]])
def test_recomputing_changes_nothing(names, precision):
    def fit(*callbacks):
        return fitted(*callbacks, ActivationPenalty("2", l1=0.01), accumulate=2, precision=precision)

    same(model := fit(Recompute(*names)), fit())
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_model_can_be_copied_while_it_recomputes():
    copies = []
    model = fitted(
        Recompute("0"), DebugCallback("on_epoch_end", lambda state: copies.append(copy.deepcopy(state.model)))
    )
    assert_same(copies[0][0](DATA[0][0]), F.linear(DATA[0][0], copies[0][0].weight, copies[0][0].bias))
    assert not torch.equal(copies[0][0].weight, model[0].weight)


def test_recomputing_inside_a_compiled_model():
    def fit(*callbacks):
        torch.compiler.reset()
        return fitted(
            *callbacks, model=torch.compile(nn.Sequential(toy_model()[:3], toy_model()[4]), backend="aot_eager")
        )

    torch.testing.assert_close(fit(Recompute("0")).state_dict(), fit().state_dict())


# Logging


def test_tensorboard_reads_back_the_history_of_a_fit_that_lost_steps(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def fit(*others):
        trainer = trainer_for(TensorBoard(every=1), SystemUse(), *others, dir=tmp_path, resume=True)
        return trainer.fit(DATA, VALID, epochs=3)

    with pytest.raises(KeyboardInterrupt):
        fit(PauseAt(7))
    next(tmp_path.glob("*/step-00000007.ckpt")).unlink()
    run = fit()
    events = reader.EventAccumulator(str(run.dir)).Reload()
    assert set(events.Tags()["scalars"]) == set(run.history) - {"step"}
    for key in events.Tags()["scalars"]:
        assert [each.step for each in events.Scalars(key)] == list(run.history[key].steps)
        assert [each.value for each in events.Scalars(key)] == pytest.approx(run.history[key][:], rel=1e-6)
    assert b'"epochs": 3' in events.Tensors("settings/text_summary")[-1].tensor_proto.string_val[0]


def test_tensorboard_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ImportError, match="pip install tensorboard"):
        TensorBoard()


@pytest.mark.parametrize("valid", [None, VALID])
def test_system_use_has_a_value_at_each_point(valid):
    import psutil

    run = trainer_for(SystemUse()).fit(DATA, valid, steps=10)
    assert run.history["system/cpu_percent"].steps == run.history["step"].steps
    assert run.history["system/memory_mb"][-1] >= 0.9 * psutil.Process().memory_info().rss / 2**20


# Mistakes


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: LinearWarmup(0), "steps must be"),
        (lambda: ConstantWarmup(5, 2), "factor must be"),
        (lambda: EpochSchedule(0.5), "takes a torch scheduler"),
        (lambda: EpochSchedule(ReduceLROnPlateau), "ReduceOnPlateau instead"),
        (lambda: EpochSchedule(nothing), "must return a torch scheduler"),
        (lambda: EpochSchedule(StepLR(sgd(toy_model()), 1)), "another optimizer"),
        (lambda: EpochSchedule(CosineAnnealingLR), "number of epochs"),
        (lambda: ReduceOnPlateau(factor=1), "between 0 and 1"),
        (lambda: ReduceOnPlateau("valid/score"), "higher or lower"),
        (lambda: ClipValue(-1), "limit must be"),
        (lambda: EMA(999), "decay must be"),
        (lambda: SWA(10), "start must be"),
        (lambda: SWA(when=5), "takes a condition"),
        (lambda: SWA(data=iter(DATA)), "read again"),
        (lambda: Mixup(0), "alpha must be"),
        (lambda: Penalty(lambda model: 0.1), "scalar tensor"),
        (lambda: WeightPenalty("1", l2=0.1), "biases=True"),
        (lambda: WeightPenalty(0.1), "l1= or l2="),
        (lambda: ActivationPenalty(l1=0.1), "names of modules"),
        (lambda: Freeze("encoder"), "no parameters at 'encoder'"),
        (lambda: Unfreeze("0", epochs=1, steps=1), "not both"),
        (lambda: Recompute("7"), "no module at '7'"),
        (lambda: pytest.importorskip("tensorboard") and TensorBoard(), "nowhere to write"),
    ],
)
def test_a_mistake_is_explained(make, words):
    model = toy_model()
    with pytest.raises(ConfigError, match=words):
        trainer_for(make(), model=model).fit(DATA, VALID, steps=4)
    assert_same(list(model.parameters()), list(toy_model().parameters()))
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_what_does_not_go_together_is_refused():
    with pytest.raises(ConfigError, match="both set the rate"):
        trainer_for(EpochSchedule(CosineAnnealingLR)).fit(DATA, epochs=1, schedule=cosine())
    with pytest.raises(ConfigError, match="floating-point inputs"):
        trainer_for(Mixup(), model=nn.Embedding(3, 3)).fit([(torch.arange(3), torch.arange(3))], epochs=1)
    with pytest.raises(ConfigError, match="no length"):
        trainer_for(SWA()).fit(Stream(), epochs=8)
    model = toy_model()
    with pytest.raises(ConfigError, match="does not hold 0.weight"):
        make_trainer(model, optimizer=sgd(model[4]), preflight=False).fit(DATA, epochs=2, callbacks=[Unfreeze("0")])


def test_a_metric_watched_by_its_bare_name_is_refused_before_any_step():
    trainer = make_trainer(metrics={"err": lambda outputs, targets: 0.5}, monitor=Best("err", mode="min"))
    before = copy.deepcopy(trainer.model.state_dict())
    with pytest.raises(ConfigError, match="Did you mean 'valid/err'"):
        trainer.fit(DATA, VALID, epochs=2, callbacks=[EMA(0.9)])
    assert_same(before, trainer.model.state_dict())
