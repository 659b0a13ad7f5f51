"""Train a line recogniser from scratch, choose it on validation, and report its error rates on the test set.

    python benchmarks/handwriting.py FOLDER

FOLDER has img/, and train.txt, val.txt and test.txt with lines of `id transcript`.
"""

import argparse
import time
from pathlib import Path

import torch

from nbtrain import Trainer, one_cycle
from nbtrain.handwriting import (
    CRNN,
    CTCStep,
    SymbolsTable,
    TextImageFromTextTableDataset,
    ToLine,
    cer,
    ctc_preflight,
    line_loader,
    wer,
)


def main(folder: Path, epochs: int, precision: str) -> None:
    started = time.perf_counter()
    train, valid, test = (
        TextImageFromTextTableDataset(folder / f"{part}.txt", folder / "img", ToLine(48, distort=part == "train"))
        for part in ("train", "val", "test")
    )
    step = CTCStep(SymbolsTable.from_transcripts(train.transcripts))
    torch.manual_seed(0)
    options = {"metrics": {"cer": cer, "wer": wer}, "monitor": "valid/cer", "preflight": ctc_preflight(step)}
    trainer = Trainer(CRNN(step.symbols.classes), step=step, lr=4e-3, clip=50, precision=precision, seed=0, **options)
    schedule = one_cycle(pct_start=0.15)
    run = trainer.fit(line_loader(train, 8, shuffle=True), line_loader(valid, 8), epochs=epochs, schedule=schedule)
    trainer.restore(run.best)
    scores = trainer.evaluate({"valid": line_loader(valid, 8), "test": line_loader(test, 8)})
    print(*(f"{key} {scores[key]:.2%}" for key in ("valid/cer", "valid/wer", "test/cer", "test/wer")), sep="  ")
    minutes = (time.perf_counter() - started) / 60
    print(f"Epoch {run.best.epoch} of {epochs}; {minutes:.1f} minutes in all, on {torch.get_num_threads()} threads")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=27)
    parser.add_argument("--precision", default="bf16", help="use fp32 on a processor without bf16 instructions")
    main(**vars(parser.parse_args()))
