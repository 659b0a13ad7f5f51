"""The hand-written loops, and nbtrain. Each takes a model, its batches, a number of epochs and a device."""

import math
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from nbtrain import Trainer

Loop = Callable[[nn.Module, Any, int, str], object]


def adamw(model: nn.Module, fused: bool = False) -> torch.optim.Optimizer:
    """As most people write it, or with the fused kernel."""
    return torch.optim.AdamW(model.parameters(), 1e-3, fused=fused or None)


def _usual(model: nn.Module, data: Any, epochs: int, device: str, fused: bool) -> Iterator[None]:
    """The usual loop. It reads no loss, keeps no history and guards nothing."""
    optimizer = adamw(model.to(device), fused)
    for _ in range(epochs):
        for inputs, labels in data:
            F.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield


def plain(model: nn.Module, data: Any, epochs: int, device: str, fused: bool = False) -> None:
    deque(_usual(model, data, epochs, device, fused), maxlen=0)


def yardstick(model: nn.Module, data: Any, device: str) -> Iterator[None]:
    """`plain` without an end, a step at a time."""
    return _usual(model, data, sys.maxsize, device, fused=False)


def guarded(model: nn.Module, data: Any, epochs: int, device: str, fused: bool = False) -> None:
    """`plain` with the least that a guard and a history take: one kernel, and one read."""
    optimizer, parameters = adamw(model.to(device), fused), list(model.parameters())
    one, losses = torch.ones((), device=device), []
    for _ in range(epochs):
        for inputs, labels in data:
            loss, found = F.cross_entropy(model(inputs.to(device)), labels.to(device)), torch.zeros_like(one)
            loss.backward()
            torch._amp_foreach_non_finite_check_and_unscale_([each.grad for each in parameters], found, one)
            value, overflowed = torch.stack([loss.detach(), found]).tolist()
            losses.append(value)
            if math.isfinite(value) and not overflowed:
                optimizer.step()
            optimizer.zero_grad()


class _Indexed:
    def __init__(self, loader: Any) -> None:
        (self.inputs, self.labels), self.size = loader.dataset.tensors, loader.batch_size

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for rows in torch.randperm(len(self.labels)).split(self.size):
            yield self.inputs.index_select(0, rows), self.labels.index_select(0, rows)


def tuned(model: nn.Module, loader: Any, epochs: int, device: str) -> None:
    """What an expert writes by hand: `guarded`, with the fused optimizer and batches cut by indexing."""
    guarded(model, _Indexed(loader), epochs, device, fused=True)


def default(model: nn.Module, data: Any, epochs: int, device: str, **options: Any) -> None:
    """Every default, the preflight and the display too."""
    Trainer(model, F.cross_entropy, device=device, **options).fit(data, epochs=epochs)


def like_for_like(model: nn.Module, data: Any, epochs: int, device: str, **options: Any) -> None:
    """The optimizer of `plain`, so that what is left is the cost of the guard, the history and the rest."""
    default(model, data, epochs, device, optimizer=adamw(model.to(device)), **options)
