"""Hugging Face Trainer, at its defaults but for display and logging."""

import tempfile
from pathlib import Path
from typing import Any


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
