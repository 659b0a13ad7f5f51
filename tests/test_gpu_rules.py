"""What only CUDA, cuDNN or a cluster would show, against stand-ins that keep their rules on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from crowd import net, rows, sgd_trainer
from forking import on_ranks
from support import assert_same, batches, learned, make_trainer, numbers
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from nbtrain import Batches, ConfigError, DebugCallback
from nbtrain.base import rng
from nbtrain.base.accelerator import CPU
from nbtrain.base.devices import stays
from nbtrain.base.placement import devices_of
from nbtrain.callbacks import Freeze, Recompute


class Replayed(torch.autograd.Function):
    """As a CUDA graph does, it gives each call's outputs and gradients in the memory of the last call's."""

    @staticmethod
    def forward(context, graph, pool, *inputs):
        with torch.enable_grad():
            context.inputs = [each.detach().requires_grad_(each.requires_grad) for each in inputs]
            context.outputs, context.pool = graph(*context.inputs), pool
        return Replayed.pooled(pool, "outputs", context.outputs)

    @staticmethod
    def backward(context, *gradients):
        torch.autograd.backward(context.outputs, gradients)
        return None, None, *Replayed.pooled(context.pool, "gradients", [each.grad for each in context.inputs])

    @staticmethod
    def pooled(pool, name, tensors):
        kept = pool.setdefault(name, [None if each is None else torch.empty_like(each) for each in tensors])
        return tuple(None if own is None else own.data.copy_(new.detach()).data for own, new in zip(kept, tensors))


def test_outputs_and_gradients_that_a_graph_writes_over_are_copied_first():
    def backend(graph, inputs):
        pool = {}
        return lambda *given: Replayed.apply(graph, pool, *given)

    def step(model, batch):
        outputs = model(batch[0])
        return {"loss": F.cross_entropy(outputs, batch[1]), "outputs": outputs, "targets": batch[1]}

    ends = []
    for options in ({"compile": {"backend": backend}}, {}):
        torch.compiler.reset()
        metrics = {"macro": MulticlassAccuracy(3)}
        trainer = make_trainer(net(), None, step=step, accumulate=3, metrics=metrics, preflight=False, **options)
        ends.append((numbers(trainer.fit(batches(48), epochs=2)), learned(trainer)))
    assert_same(*ends)


class Tagger(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 3)
        self.rnn = nn.LSTM(4, 4, 2, batch_first=True, dropout=dropout)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0][:, -1])


@pytest.mark.parametrize("how", ["by hand", "Freeze", "recomputed"])
def test_a_frozen_rnn_runs_in_train_mode_without_its_dropout(how, monkeypatch):
    def as_cudnn(*arguments):
        assert arguments[6] or not arguments[0].requires_grad, "cudnn RNN backward can only be called in training mode"
        return lstm(*arguments)

    lstm, ends = torch.nn.modules.rnn._VF.lstm, []
    monkeypatch.setattr(torch.nn.modules.rnn._VF, "lstm", as_cudnn, raising=False)
    data = Batches(torch.arange(160).view(32, 5) % 9, torch.arange(32) % 3, batch_size=8)
    for dropout in (0.5, 0.0):
        model, callbacks = Tagger(dropout), {"Freeze": [Freeze("rnn")], "recomputed": [Recompute("rnn")]}.get(how, [])
        model.rnn.requires_grad_(False).eval()
        (trainer := make_trainer(model, callbacks=callbacks)).fit(data, epochs=2)
        assert not model.rnn.training and model.rnn.dropout == dropout
        ends.append(learned(trainer))
    assert_same(*ends)


SRUN = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}


@pytest.mark.parametrize(
    "environment, parallel, is_refused",
    [
        (SRUN, "ddp", True),
        ({**SRUN, "SLURM_STEP_NUM_TASKS": "4"}, "fsdp", True),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "ddp", True),
        ({**SRUN, "SLURM_STEP_NUM_TASKS": "1"}, "ddp", False),
        ({**SRUN, "RANK": "0", "WORLD_SIZE": "1"}, "ddp", False),
        (SRUN, "auto", False),
        (SRUN, False, False),
    ],
)
def test_tasks_that_would_train_alone_are_refused(environment, parallel, is_refused, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if is_refused:
        with pytest.raises(ConfigError, match="would train alone(.|\n)*torchrun"):
            make_trainer(parallel=parallel)
    else:
        assert make_trainer(parallel=parallel).world_size == 1


def test_the_reducer_has_no_unused_parameter_to_ask_the_device_about():
    def program():
        def note(state):
            used.append(engine._reducers[state.optimizer][1].reducer._get_local_used_map().tolist())

        trainer, used = sgd_trainer("ddp", net(), preflight=False), []
        engine = trainer._learner.engine
        trainer.fit(rows(48), steps=2, callbacks=[DebugCallback("after_step", note)])
        return used

    assert [set(each) for each in on_ranks(program)[0]] == [{2}, {2}]


def test_auto_leaves_a_model_that_is_on_several_gpus(monkeypatch):
    one, two = torch.device("cuda", 0), torch.device("cuda", 1)
    for places, expected in (([one, two], True), ([two], False), ([one, CPU], False)):
        monkeypatch.setattr("nbtrain.base.devices.devices_in", lambda model, places=places: places)
        assert stays(nn.Identity(), "auto") == expected


def test_auto_takes_the_gpu_that_the_model_is_on(monkeypatch):
    from nbtrain import parallel

    monkeypatch.setattr(parallel, "devices_in", lambda model: [torch.device("cuda", 1), CPU])
    monkeypatch.setattr(parallel, "pick_device", lambda device: device)
    assert parallel.device_for("auto", parallel.join(), nn.Identity()) == torch.device("cuda", 1)


def test_a_generator_from_another_kind_of_device_is_seeded_from_its_state():
    generators = [torch.Generator().manual_seed(seed) for seed in range(3)]
    for generator, state in zip(generators, ([1] * 16, [1] * 16, [2] * 16)):  # CUDA's has a seed and an offset
        rng.set_state(generator, torch.tensor(state, dtype=torch.uint8))
    first, second, third = (torch.rand((), generator=each) for each in generators)
    assert first == second != third


def test_a_run_on_the_cpu_has_no_notes_of_devices():
    assert devices_of({"total": torch.ones(2)}, CPU) is None
    assert not {"devices"} & {*(last := make_trainer().fit(batches(), steps=1).last), *last["fit"], *last["metrics"]}
