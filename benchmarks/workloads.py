"""The models and their data. All are classifiers of random inputs, trained with AdamW and cross-entropy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

CLASSES, WORDS = 10, 1000


def mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, CLASSES))


def cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, CLASSES))


class Transformer(nn.Module):
    def __init__(self, width: int = 64, length: int = 32) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, width), nn.Parameter(0.02 * torch.randn(length, width))
        layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(2)]
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(width, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.words(tokens) + self.places).mean(1))


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[], nn.Module]
    inputs: Callable[[int], Tensor]  # so many samples
    batches: int  # in an epoch
    batch_size: int = 32

    def model(self) -> nn.Module:
        """The same weights each time."""
        torch.manual_seed(0)
        return self.build()

    def loader(self) -> DataLoader[tuple[Tensor, ...]]:
        """The same samples each time, shuffled."""
        torch.manual_seed(1)
        rows = self.batches * self.batch_size
        return DataLoader(TensorDataset(self.inputs(rows), torch.randint(CLASSES, (rows,))), self.batch_size, True)

    def ready_made(self, device: str) -> list[tuple[Tensor, Tensor]]:
        return [(inputs.to(device), labels.to(device)) for inputs, labels in self.loader()]


def _rows(count: int) -> Tensor:
    return torch.randn(count, 64)


MLP_64 = Workload("MLP, width 64", partial(mlp, 64), _rows, 250)
MLP_256 = Workload("MLP, width 256", partial(mlp, 256), _rows, 150)
MLP_512 = Workload("MLP, width 512", partial(mlp, 512), _rows, 100)
CNN = Workload("CNN with BatchNorm", cnn, lambda count: torch.randn(count, 3, 32, 32), 20)
TRANSFORMER = Workload("Transformer", Transformer, lambda count: torch.randint(WORDS, (count, 32)), 20)
