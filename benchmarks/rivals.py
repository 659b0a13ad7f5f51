"""Other trainers, each as its own introduction writes it, with display, logging and saving off."""

import logging
import tempfile
import warnings
from pathlib import Path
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


def hugging_face(model: Any, train: Any, valid: Any, epochs: int, folder: Path | None) -> None:
    """Over ready-made batches. With a `folder`, it saves after each epoch and keeps two checkpoints."""
    from transformers import PrinterCallback, Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as unused:
        arguments = TrainingArguments(
            str(folder or unused),
            num_train_epochs=epochs,
            per_device_train_batch_size=1,
            per_device_eval_batch_size=1,
            learning_rate=1e-4,
            eval_strategy="epoch" if valid else "no",
            save_strategy="epoch" if folder else "no",
            save_total_limit=2,
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        )
        trainer = Trainer(model, arguments, lambda batches: batches[0], train, valid)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
