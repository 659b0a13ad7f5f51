"""Other trainers, each as its own introduction writes it, with display, logging and saving off."""

import logging
import warnings
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from ignite.engine import create_supervised_trainer
from torch import nn

from benchmarks.loops import Loop, adamw


class Classifier(lightning.LightningModule):
    def __init__(self, model: nn.Module, fused: bool) -> None:
        super().__init__()
        self.model, self.fused = model, fused

    def training_step(self, batch: Any, _: int) -> torch.Tensor:
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return adamw(self.model, self.fused)


def with_lightning(model: nn.Module, data: Any, epochs: int, device: str, fused: bool = False) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # advice on loader workers
        lightning.Trainer(
            accelerator=device,
            devices=1,
            max_epochs=epochs,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Classifier(model, fused), data)


def with_ignite(model: nn.Module, data: Any, epochs: int, device: str, fused: bool = False) -> None:
    create_supervised_trainer(model, adamw(model.to(device), fused), F.cross_entropy, device).run(data, epochs)


def with_accelerate(model: nn.Module, data: Any, epochs: int, device: str, fused: bool = False) -> None:
    accelerator = Accelerator(cpu=device == "cpu")
    model, optimizer, data = accelerator.prepare(model, adamw(model.to(device), fused), data)
    for _ in range(epochs):
        for inputs, labels in data:
            accelerator.backward(F.cross_entropy(model(inputs), labels))
            optimizer.step()
            optimizer.zero_grad()


RIVALS: dict[str, Loop] = {"Lightning": with_lightning, "Ignite": with_ignite, "Accelerate": with_accelerate}
