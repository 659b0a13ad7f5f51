"""Twenty ordinary research programs, model-written apart from the library's code, from its manual alone.

Each is `program(folder, pause)`: it builds everything afresh, trains for 10 to 16 steps in `folder` with the callback
`pause` (or None) among its own, and returns the trainer. Other files go under `folder.parent`.

They are correct, and untidy on purpose: timers, time stamps, caches, open files and globals. A warning that their
code or data has changed, or that their state cannot be saved, is a false alarm. Those in `UNSEEDED` do not seed the
creation of their model.
"""

import argparse
import copy
import csv
import functools
import io
import json
import logging
import math
import os
import random
import tempfile
import time
import uuid
from collections import Counter, defaultdict, deque
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler, random_split
from tqdm import tqdm

from nbtrain import Batches, Callback, EarlyStopping, Every, Hook, Phase, Trainer, accuracy, cosine, one_cycle
from nbtrain.callbacks import EMA

log = logging.getLogger(__name__)

COMMON = {"resume": True, "seed": 0, "device": "cpu", "progress": False}


def blobs(n=32, features=6, classes=3, seed=0):
    g = torch.Generator().manual_seed(seed)
    y = torch.arange(n) % classes
    return torch.randn(n, features, generator=g) + 1.5 * F.one_hot(y, features) - 0.25, y


def mlp(n_in=6, hidden=16, n_out=3, p=0.1):
    return nn.Sequential(nn.Linear(n_in, hidden), nn.ReLU(), nn.Dropout(p), nn.Linear(hidden, n_out))


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


# A first script: globals, a list of losses, and print.

losses = []
iteration = 0
started = None


def train_step(model, batch):
    global iteration
    x, y = batch
    loss = F.cross_entropy(model(x), y)
    if model.training:
        iteration += 1
        losses.append(loss.item())
        if iteration % 4 == 0:
            print(f"iter {iteration}: loss {np.mean(losses[-4:]):.3f} ({time.time() - started:.1f} s)")
    return loss


def first_script(folder, pause):
    global iteration, started
    losses.clear()
    iteration, started = 0, time.time()
    train = DataLoader(TensorDataset(*blobs()), batch_size=8, shuffle=True)
    valid = DataLoader(TensorDataset(*blobs(16, seed=1)), batch_size=16)
    trainer = Trainer(mlp(), step=train_step, lr=1e-2, callbacks=[pause], dir=folder, **COMMON)
    trainer.fit(train, valid, epochs=3)
    return trainer


# After the ImageNet example: argparse, meters and a step decay.


class AverageMeter:
    def __init__(self, name):
        self.name = name
        self.val = self.sum = self.count = self.avg = 0

    def update(self, val, n=1):
        self.val = val
        self.sum += val * n
        self.count += n
        self.avg = self.sum / self.count

    def __str__(self):
        return f"{self.name} {self.val:.3f} ({self.avg:.3f})"


def argparse_and_meters(folder, pause):
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--smoothing", type=float, default=0.1)
    parser.add_argument("--print-freq", type=int, default=5)
    parser.add_argument("--name", default=f"exp-{datetime.now():%Y%m%d-%H%M%S-%f}")
    args = parser.parse_args(["--lr", "0.05"])
    args.output_dir, args.pid = str(folder), os.getpid()

    torch.manual_seed(1)
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(16, 3)
    )
    x, y = blobs(48, 16)
    train_set, val_set = random_split(TensorDataset(x.view(-1, 1, 4, 4), y), [32, 16])
    batch_time, loss_meter = AverageMeter("Time"), AverageMeter("Loss")
    end = time.time()

    def step(model, batch):
        nonlocal end
        images, target = batch
        output = model(images)
        loss = F.cross_entropy(output, target, label_smoothing=args.smoothing)
        loss_meter.update(loss.item(), images.size(0))
        batch_time.update(time.time() - end)
        end = time.time()
        if batch_time.count % args.print_freq == 0:
            print(args.name, batch_time, loss_meter, sep="\t")
        return {"loss": loss, "outputs": output, "targets": target}

    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=1e-4)
    trainer = Trainer(
        model, optimizer=optimizer, step=step, metrics={"acc1": accuracy}, callbacks=[pause], dir=folder, **COMMON
    )
    trainer.fit(
        DataLoader(train_set, 8, shuffle=True, drop_last=True),
        DataLoader(val_set, 8),
        epochs=3,
        schedule=lambda opt, total: torch.optim.lr_scheduler.StepLR(opt, step_size=total // 3, gamma=0.5),
    )
    return trainer


# A small GPT: a dataclass for the config, a mask made on first use, and tied weights.


@dataclass
class GPTConfig:
    vocab: int = 11
    block: int = 6
    width: int = 8
    dropout: float = 0.1
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    created: datetime = field(default_factory=datetime.now)
    out_dir: Path = Path("out")


class TinyGPT(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.cfg = cfg
        self.tok, self.pos = nn.Embedding(cfg.vocab, cfg.width), nn.Embedding(cfg.block, cfg.width)
        nn.init.normal_(self.tok.weight, std=0.02)
        self.layer = nn.TransformerEncoderLayer(cfg.width, 2, 16, cfg.dropout, batch_first=True)
        self.head = nn.Linear(cfg.width, cfg.vocab, bias=False)
        self.head.weight = self.tok.weight
        self._mask = None

    def forward(self, idx):
        t = idx.size(1)
        if self._mask is None or self._mask.size(0) != t:
            self._mask = nn.Transformer.generate_square_subsequent_mask(t)
        return self.head(self.layer(self.tok(idx) + self.pos(torch.arange(t)), self._mask))


def gpt_with_cached_mask(folder, pause):
    cfg = GPTConfig(out_dir=folder.parent)
    (cfg.out_dir / f"config-{cfg.run_id}.json").write_text(json.dumps(asdict(cfg), default=str))
    torch.manual_seed(1337)
    tokens = torch.randint(cfg.vocab, (40, cfg.block + 1))

    def lm_loss(logits, targets):
        return F.cross_entropy(logits.reshape(-1, cfg.vocab), targets.reshape(-1))

    trainer = Trainer(TinyGPT(cfg), lm_loss, lr=3e-3, accumulate=2, clip=1.0, callbacks=[pause], dir=folder, **COMMON)
    train = Batches(tokens[:32, :-1], tokens[:32, 1:], batch_size=4, shuffle=True)
    valid = Batches(tokens[32:, :-1], tokens[32:, 1:], batch_size=8)
    trainer.fit(train, valid, steps=12, schedule=cosine(warmup=3), valid_every=Every(steps=6))
    return trainer


# Truncated backpropagation through time: the hidden state goes from batch to batch.


class WordLSTM(nn.Module):
    def __init__(self, ntoken):
        super().__init__()
        self.encoder, self.drop = nn.Embedding(ntoken, 8), nn.Dropout(0.2)
        self.rnn, self.decoder = nn.LSTM(8, 8), nn.Linear(8, ntoken)
        self.hidden = None

    def forward(self, words):
        output, hidden = self.rnn(self.drop(self.encoder(words)), self.hidden)
        self.hidden = tuple(h.detach() for h in hidden)
        return self.decoder(output).flatten(0, 1)


class ResetHidden(Callback):
    def on_epoch_begin(self, state):
        state.model.hidden = None


def stateful_lstm(folder, pause):
    words = ("the cat sat on the mat and the dog lay by the door " * 10).split()
    word2idx = {word: i for i, word in enumerate(sorted(set(words)))}
    source = torch.tensor([word2idx[word] for word in words[:116]]).view(4, -1).t().contiguous()
    batches = [(source[i : i + 4], source[i + 1 : i + 5].reshape(-1)) for i in range(0, len(source) - 1, 4)]
    torch.manual_seed(1111)
    trainer = Trainer(
        WordLSTM(len(word2idx)),
        nn.CrossEntropyLoss(),
        torch.optim.SGD,
        lr=1.0,
        clip=0.25,
        callbacks=[ResetHidden(), pause],
        dir=folder,
        **COMMON,
    )
    trainer.fit(batches, epochs=2)
    return trainer


# A VAE whose loss counts its own calls to warm up the KL term.


class VAE(nn.Module):
    def __init__(self, hparams):
        super().__init__()
        self.hparams = hparams
        self.enc, self.dec = mlp(6, 12, 2 * hparams["latent"], 0.0), mlp(hparams["latent"], 12, 6, 0.0)

    def forward(self, x):
        self.mu, self.logvar = self.enc(x).chunk(2, dim=1)
        return self.dec(self.mu + torch.randn_like(self.mu) * (0.5 * self.logvar).exp())


class Elbo:
    def __init__(self, warmup):
        self.warmup, self.n_iter = warmup, 0
        self.history = defaultdict(list)

    def __call__(self, model, batch):
        (x,) = batch
        if model.training:
            self.n_iter += 1
        beta = min(1.0, self.n_iter / self.warmup)
        recon = F.mse_loss(model(x), x)
        kl = -0.5 * (1 + model.logvar - model.mu**2 - model.logvar.exp()).mean()
        self.history["kl"].append(kl.detach())
        self.history["beta"].append(beta)
        return {"loss": recon + beta * kl, "recon": recon, "kl": kl}


def vae_with_kl_warmup(folder, pause):
    hparams = {"latent": 2, "warmup": 10, "lr": 5e-3, "tag": f"vae_{time.time()}"}
    torch.manual_seed(0)
    trainer = Trainer(
        VAE(hparams), step=Elbo(hparams["warmup"]), lr=hparams["lr"], callbacks=[pause], dir=folder, **COMMON
    )
    train = DataLoader(TensorDataset(blobs()[0]), batch_size=8, shuffle=True)
    trainer.fit(train, DataLoader(TensorDataset(blobs(8, seed=1)[0]), batch_size=8), epochs=3)
    return trainer


# A GAN with spectral norm, a pool of old fakes, and samples saved as it goes.


class FakePool:
    def __init__(self, size):
        self.size, self.items = size, []

    def query(self, fakes):
        if len(self.items) < self.size:
            self.items.append(fakes)
        elif random.random() > 0.5:
            i = random.randrange(self.size)
            fakes, self.items[i] = self.items[i], fakes
        return fakes


def gan_with_pool(folder, pause):
    seed_everything(999)
    netG = mlp(4, 16, 2, 0.0)
    netD = nn.Sequential(spectral_norm(nn.Linear(2, 16)), nn.LeakyReLU(0.2), spectral_norm(nn.Linear(16, 1)))
    reals = torch.randn(48, 2) * 0.3 + torch.tensor([1.0, -1.0])
    fixed_noise, pool, G_losses = torch.randn(4, 4), FakePool(3), []
    sample_dir = Path(tempfile.mkdtemp(prefix="samples-", dir=folder.parent))

    def d_step(nets, real):
        fake = pool.query(netG(torch.randn(len(real), 4)).detach())
        return F.softplus(-netD(real)).mean() + F.softplus(netD(fake)).mean()

    def g_step(nets, real):
        errG = F.softplus(-netD(netG(torch.randn(len(real), 4)))).mean()
        G_losses.append(errG.item())
        return errG

    class Samples(Callback):
        def on_epoch_end(self, state):
            with torch.no_grad():
                np.save(sample_dir / f"fake_{state.step:04d}.npy", netG(fixed_noise).numpy())

    adam = functools.partial(torch.optim.Adam, lr=2e-3, betas=(0.5, 0.999))
    phases = {"d": Phase(d_step, adam(netD.parameters())), "g": Phase(g_step, adam(netG.parameters()), every=2)}
    nets = nn.ModuleDict({"g": netG, "d": netD})
    trainer = Trainer(nets, phases=phases, callbacks=[Samples(), pause], dir=folder, **COMMON)
    trainer.fit(list(reals.split(8)), steps=14)
    return trainer


# Mean teacher: the teacher lives outside the model, and a callback with no state_dict moves it.


def sigmoid_rampup(current, length):
    return float(np.exp(-5.0 * (1.0 - np.clip(current, 0, length) / length) ** 2))


class UpdateTeacher(Callback):
    def __init__(self, teacher, decay):
        self.teacher, self.decay, self.global_step = teacher, decay, 0

    def after_step(self, state):
        self.global_step += 1
        alpha = min(1 - 1 / (self.global_step + 1), self.decay)
        for ema_param, param in zip(self.teacher.parameters(), state.model.parameters()):
            ema_param.data.mul_(alpha).add_(param.data, alpha=1 - alpha)


def mean_teacher(folder, pause):
    torch.manual_seed(3)
    student = mlp()
    teacher = copy.deepcopy(student).requires_grad_(False).eval()
    updater = UpdateTeacher(teacher, 0.95)

    def step(model, batch):
        x, y, unlabelled = batch
        with torch.no_grad():
            target = teacher(unlabelled + 0.1 * torch.randn_like(unlabelled)).softmax(1)
        consistency = F.mse_loss(model(unlabelled).softmax(1), target)
        return F.cross_entropy(model(x), y) + 10 * sigmoid_rampup(updater.global_step, 8) * consistency

    trainer = Trainer(student, step=step, lr=1e-2, callbacks=[updater, pause], dir=folder, **COMMON)
    trainer.fit(Batches(*blobs(), blobs(seed=2)[0], batch_size=8, shuffle=True), epochs=3)
    return trainer


# Q-learning from logged transitions, with a replay buffer and a target network.


class Agent:
    GAMMA = 0.9

    def __init__(self):
        self.policy_net = mlp(4, 16, 2, 0.0)
        self.target_net = copy.deepcopy(self.policy_net).eval()
        self.memory = deque(maxlen=24)
        self.rng = random.Random(7)
        self.steps_done = 0
        self.t0 = time.monotonic()

    def learn(self, net, transitions):
        self.memory.extend(zip(*transitions))
        s, a, r, s2 = map(torch.stack, zip(*self.rng.sample(list(self.memory), min(8, len(self.memory)))))
        if self.steps_done % 4 == 0:
            self.target_net.load_state_dict(net.state_dict())
        self.steps_done += 1
        self.fps = self.steps_done / (time.monotonic() - self.t0 + 1e-9)
        with torch.no_grad():
            target = r + self.GAMMA * self.target_net(s2).amax(1)
        return F.smooth_l1_loss(net(s).gather(1, a[:, None]).squeeze(1), target)


def replay_buffer(folder, pause):
    torch.manual_seed(5)
    agent = Agent()
    states, actions = torch.randn(57, 4), torch.randint(2, (56,))
    episodes = Batches(states[:-1], actions, states[:-1, 0] * (2 * actions - 1), states[1:], batch_size=4)
    optimizer = torch.optim.RMSprop(agent.policy_net.parameters(), lr=1e-3)
    trainer = Trainer(agent.policy_net, optimizer=optimizer, step=agent.learn, callbacks=[pause], dir=folder, **COMMON)
    trainer.fit(episodes, epochs=1)
    return trainer


# Distillation from a teacher on disk, with features caught by forward hooks.

activation = {}


def get_activation(name):
    def hook(module, inputs, output):
        activation[name] = output

    return hook


def distillation_with_hooks(folder, pause):
    activation.clear()
    torch.manual_seed(0)
    teacher_path = folder.parent / f"teacher-{uuid.uuid4()}.pt"
    torch.save(mlp().state_dict(), teacher_path)
    teacher, student = mlp().eval(), mlp()
    teacher.load_state_dict(torch.load(teacher_path))
    teacher[1].register_forward_hook(get_activation("teacher"))
    student[1].register_forward_hook(get_activation("student"))
    dead = []
    student[1].register_forward_hook(lambda m, i, o: dead.append((o == 0).float().mean().item()))

    def kd(model, batch, T, alpha):
        x, y = batch
        with torch.no_grad():
            soft = F.softmax(teacher(x) / T, dim=1)
        logits = model(x)
        kl = F.kl_div(F.log_softmax(logits / T, dim=1), soft, reduction="batchmean") * T * T
        hint = F.mse_loss(activation["student"], activation["teacher"])
        return alpha * kl + (1 - alpha) * F.cross_entropy(logits, y) + 0.1 * hint

    step = functools.partial(kd, T=4.0, alpha=0.7)
    trainer = Trainer(student, step=step, lr=5e-3, callbacks=[pause], dir=folder, **COMMON)
    trainer.fit(Batches(*blobs(), batch_size=8, shuffle=True), Batches(*blobs(8, seed=1), batch_size=8), epochs=3)
    return trainer


# Images unpacked into a new scratch folder at each start, decoded once and flipped at random.


class CachedImageFolder(Dataset):
    def __init__(self, root, augment):
        self.root, self.augment = root, augment
        self.paths = sorted(Path(root).glob("*.png"))
        self.cache, self.hits, self.decode_seconds = {}, 0, 0.0

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        if path in self.cache:
            self.hits += 1
        else:
            tic = time.perf_counter()
            with Image.open(path) as image:
                self.cache[path] = np.asarray(image, dtype=np.float32) / 127.5 - 1
            self.decode_seconds += time.perf_counter() - tic
        pixels = torch.tensor(self.cache[path])[None]
        if self.augment and random.random() < 0.5:
            pixels = pixels.flip(-1)
        return pixels, int(path.stem.split("_")[1])


def images_in_scratch_folder(folder, pause):
    seed_everything(42)
    scratch = tempfile.mkdtemp(dir=folder.parent)
    for split, count in [("train", 16), ("val", 4)]:
        os.makedirs(os.path.join(scratch, split))
        for i in range(count):
            pixels = np.random.randint(0, 200, (6, 6)) + 50 * (i % 2)
            Image.fromarray(pixels.astype("uint8")).save(os.path.join(scratch, split, f"{i:03d}_{i % 2}.png"))
    loaders = {
        split: DataLoader(CachedImageFolder(f"{scratch}/{split}", split == "train"), 4, shuffle=split == "train")
        for split in ["train", "val"]
    }
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 2))
    trainer = Trainer(model, F.cross_entropy, metrics={"acc": accuracy}, callbacks=[pause], dir=folder, **COMMON)
    trainer.fit(loaders["train"], loaders["val"], epochs=3, lr=1e-2, schedule=one_cycle())
    return trainer


# Forecasting from a file that is mapped on first use, with a weight-normed convolution.


class Windows(Dataset):
    def __init__(self, filename, length, window=8):
        self.filename, self.length, self.window = filename, length, window
        self._data = None

    @property
    def data(self):
        if self._data is None:
            self._data = np.memmap(self.filename, dtype=np.float32, mode="r")
        return self._data

    def __len__(self):
        return self.length - self.window

    def __getitem__(self, i):
        chunk = torch.from_numpy(np.array(self.data[i : i + self.window + 1]))
        return chunk[None, :-1], chunk[-1:]


def lazy_file_forecast(folder, pause):
    filename = folder.parent / f"series-{time.time_ns()}.bin"
    np.sin(np.arange(56) / 3).astype(np.float32).tofile(filename)
    torch.manual_seed(2)
    tcn = nn.Sequential(weight_norm(nn.Conv1d(1, 4, 3, dilation=2)), nn.GELU(), nn.Flatten(), nn.Linear(16, 1))
    trainer = Trainer(tcn, nn.HuberLoss(), lr=1e-2, callbacks=[EMA(0.9), pause], dir=folder, **COMMON)
    trainer.fit(DataLoader(Windows(filename, 56), batch_size=8, shuffle=True), epochs=2)
    return trainer


# Loggers of one's own: tqdm, logging and a CSV file.


class ProgressBar(Callback):
    def __init__(self, total):
        self.total, self.bar = total, None

    def on_train_begin(self, state):
        self.bar = tqdm(total=self.total, initial=state.step, file=io.StringIO())

    def after_step(self, state):
        self.bar.update()
        self.bar.set_postfix(loss=state.losses["loss"].item())

    def on_train_end(self, state):
        self.bar.close()


class CSVLogger(Callback):
    def __init__(self, directory):
        self.path = directory / f"metrics_{datetime.now():%H%M%S_%f}.csv"
        self.logger = logging.getLogger(f"{__name__}.csv")

    def on_train_begin(self, state):
        self.file = self.path.open("a", newline="")
        self.writer = csv.writer(self.file)
        self.start = datetime.now()

    def after_step(self, state):
        self.elapsed = datetime.now() - self.start
        self.writer.writerow([state.step, state.losses["loss"].item(), self.elapsed.total_seconds()])
        self.file.flush()

    def on_train_end(self, state):
        self.file.close()
        self.logger.info("wrote %s", self.path)


def homemade_loggers(folder, pause):
    run_name = f"baseline-{uuid.uuid4().hex[:6]}"
    report = Hook(Every(steps=3), lambda state: log.info("%s is at step %d", run_name, state.step))
    callbacks = [ProgressBar(12), CSVLogger(folder.parent), report, pause]
    trainer = Trainer(mlp(), nn.CrossEntropyLoss(), lr=1e-2, callbacks=callbacks, dir=folder, **COMMON)
    trainer.fit(Batches(*blobs(), batch_size=8, shuffle=True), Batches(*blobs(8, seed=1), batch_size=None), epochs=3)
    return trainer


# An optimizer and a scheduler copied from two papers.


class Lookahead(torch.optim.Optimizer):
    def __init__(self, base, k=3, alpha=0.5):
        super().__init__(base.param_groups, base.defaults)
        self.base, self.k, self.alpha, self.counter = base, k, alpha, 0
        self.slow = [p.detach().clone() for group in self.param_groups for p in group["params"]]

    @torch.no_grad()
    def step(self, closure=None):
        loss = self.base.step(closure)
        self.counter += 1
        if self.counter % self.k == 0:
            for slow, fast in zip(self.slow, (p for group in self.param_groups for p in group["params"])):
                fast.copy_(slow.lerp_(fast, self.alpha))
        return loss

    def state_dict(self):
        return {**self.base.state_dict(), "slow": self.slow, "counter": self.counter}

    def load_state_dict(self, saved):
        self.base.load_state_dict({"state": saved["state"], "param_groups": saved["param_groups"]})
        self.param_groups = self.base.param_groups
        self.slow, self.counter = [p.clone() for p in saved["slow"]], saved["counter"]


class NoamLR(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, warmup):
        self.warmup = warmup
        super().__init__(optimizer)

    def get_lr(self):
        n = self.last_epoch + 1
        return [lr * min(n / self.warmup, math.sqrt(self.warmup / n)) for lr in self.base_lrs]


def lookahead_and_noam(folder, pause):
    torch.manual_seed(0)
    model = mlp()
    decay = [p for p in model.parameters() if p.ndim > 1]
    no_decay = [p for p in model.parameters() if p.ndim == 1]
    optimizer = Lookahead(torch.optim.AdamW([{"params": decay}, {"params": no_decay, "weight_decay": 0.0}], lr=2e-2))
    trainer = Trainer(model, F.cross_entropy, optimizer, callbacks=[pause], dir=folder, **COMMON)
    trainer.fit(Batches(*blobs(), batch_size=8, shuffle=True), steps=13, schedule=lambda opt, _: NoamLR(opt, 4))
    return trainer


# An unbalanced table, with a weighted sampler, a focal loss and torchmetrics.


class FocalLoss(nn.Module):
    def __init__(self, gamma=2.0):
        super().__init__()
        self.gamma = gamma

    def forward(self, logits, target):
        ce = F.cross_entropy(logits, target, reduction="none")
        self.last_per_sample = ce.detach().numpy()
        return ((1 - torch.exp(-ce)) ** self.gamma * ce).mean()


def table_with_torchmetrics(folder, pause):
    import pandas as pd
    from sklearn.preprocessing import StandardScaler
    from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

    class Rows(Dataset):
        def __init__(self, df, scaler):
            self.df, self.scaler, self.loaded_at = df, scaler, pd.Timestamp.now()

        @functools.cached_property
        def features(self):
            return self.scaler.transform(self.df[columns]).astype("float32")

        def __len__(self):
            return len(self.df)

        def __getitem__(self, i):
            return self.features[i], int(self.df["label"].iloc[i])

    columns = ["age", "dose", "weight", "pulse"]
    df = pd.DataFrame(np.random.default_rng(0).normal(50, 10, (48, 4)), columns=columns)
    df["label"] = (df["dose"] > 54).astype(int)
    train_df, valid_df = df[:32], df[32:]
    scaler, counts = StandardScaler().fit(train_df[columns]), Counter(train_df["label"])
    sampler = WeightedRandomSampler([1 / counts[label] for label in train_df["label"]], len(train_df))
    torch.manual_seed(0)
    trainer = Trainer(
        mlp(4, 16, 2),
        FocalLoss(),
        lr=1e-2,
        metrics={"acc": MulticlassAccuracy(2), "f1": MulticlassF1Score(2)},
        callbacks=[EarlyStopping(patience=5), pause],
        dir=folder,
        **COMMON,
    )
    train, valid = DataLoader(Rows(train_df, scaler), 8, sampler=sampler), DataLoader(Rows(valid_df, scaler), 16)
    trainer.fit(train, valid, epochs=3)
    return trainer


# Fine-tuning in two fits: the head first, then everything.


class KeepBest(Callback):
    def __init__(self):
        self.best_loss, self.best_weights, self.found_at = float("inf"), None, None

    def on_epoch_end(self, state):
        if state.history["valid/loss"][-1] < self.best_loss:
            self.best_loss, self.found_at = state.history["valid/loss"][-1], time.ctime()
            self.best_weights = copy.deepcopy(state.model.state_dict())


def freeze_then_finetune(folder, pause):
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("backbone", nn.Sequential(nn.Linear(6, 12), nn.LayerNorm(12), nn.Tanh()))
    model.add_module("head", nn.Sequential(nn.Dropout(0.2), nn.Linear(12, 3)))
    train, valid = Batches(*blobs(), batch_size=8, shuffle=True), Batches(*blobs(12, seed=1), batch_size=None)
    trainer = Trainer(model, F.cross_entropy, callbacks=[KeepBest(), pause], dir=folder, **COMMON)

    for param in model.backbone.parameters():
        param.requires_grad = False
    trainer.fit(train, valid, epochs=1, lr=1e-2)
    print("after the head:", trainer.evaluate(valid))

    for param in model.backbone.parameters():
        param.requires_grad = True
    trainer.fit(train, valid, epochs=2, lr={"backbone": 1e-3, "head": 5e-3})
    return trainer


# A tiny BERT, with a collator that pads and counts.


class PadCollator:
    def __init__(self):
        self.tokens_seen, self.lengths = 0, Counter()

    def __call__(self, rows):
        ids = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
        self.tokens_seen += ids.numel()
        self.lengths.update(len(row["input_ids"]) for row in rows)
        labels = torch.tensor([row["label"] for row in rows])
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def tiny_bert(folder, pause):
    from transformers import BertConfig, BertForSequenceClassification, get_linear_schedule_with_warmup

    seed_everything(42)
    rows = [{"input_ids": random.choices(range(1, 20), k=random.randint(3, 7)), "label": i % 2} for i in range(28)]
    config = BertConfig(
        vocab_size=20,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=8,
    )
    config.name_or_path = tempfile.mkdtemp(prefix="bert-", dir=folder.parent)
    collator = PadCollator()
    model = BertForSequenceClassification(config)
    trainer = Trainer(model, lr=1e-3, clip=1.0, callbacks=[pause], dir=folder, **COMMON)
    trainer.fit(
        DataLoader(rows[:24], 4, shuffle=True, collate_fn=collator),
        DataLoader(rows[24:], 4, collate_fn=collator),
        epochs=2,
        schedule=lambda opt, total: get_linear_schedule_with_warmup(opt, 2, total),
    )
    return trainer


# Contrastive learning with a queue of negatives, and timers around each part.

TIMINGS = defaultdict(float)


def timed(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        tic = time.perf_counter()
        result = fn(*args, **kwargs)
        TIMINGS[fn.__name__] += time.perf_counter() - tic
        return result

    return wrapper


@timed
def augment(x, strength):
    return x + strength * torch.randn_like(x)


class QueueContrast(nn.Module):
    def __init__(self, opt):
        super().__init__()
        self.opt, self.encoder = opt, mlp(6, 16, opt.dim, 0.0)
        self.register_buffer("queue", F.normalize(torch.randn(opt.K, opt.dim), dim=1))
        self.ptr = 0

    @timed
    def forward(self, x):
        q = F.normalize(self.encoder(augment(x, self.opt.noise)), dim=1)
        with torch.no_grad():
            k = F.normalize(self.encoder(augment(x, self.opt.noise)), dim=1)
        logits = torch.cat([(q * k).sum(1, keepdim=True), q @ self.queue.clone().T], dim=1) / self.opt.T
        if self.training:
            self.queue[self.ptr : self.ptr + len(k)] = k
            self.ptr = (self.ptr + len(k)) % self.opt.K
        return F.cross_entropy(logits, torch.zeros(len(x), dtype=torch.long))


def contrastive_queue(folder, pause):
    TIMINGS.clear()
    opt = SimpleNamespace(dim=4, K=24, T=0.2, noise=0.3, job=uuid.uuid4(), save_folder=folder)
    torch.manual_seed(0)
    trainer = Trainer(
        QueueContrast(opt), step=lambda model, batch: model(batch[0]), lr=5e-3, callbacks=[pause], dir=folder, **COMMON
    )
    trainer.fit(DataLoader(TensorDataset(*blobs(36)), batch_size=8, shuffle=True, drop_last=True), epochs=3)
    log.debug("timings: %s", dict(TIMINGS))
    return trainer


# Text of uneven length, tokenized through a cache, and a GRU on packed sequences.

VOCAB = {word: i for i, word in enumerate(["<pad>", "good", "bad", "film", "plot", "very", "not"])}


@functools.lru_cache(maxsize=1024)
def tokenize(text):
    return tuple(VOCAB[word] for word in text.lower().split())


def collate_reviews(examples):
    ids = [torch.tensor(tokenize(text)) for text, _ in examples]
    labels = torch.tensor([label for _, label in examples], dtype=torch.float)
    return pad_sequence(ids, batch_first=True), torch.tensor([len(row) for row in ids]), labels


class Sentiment(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.gru, self.fc = nn.Embedding(len(VOCAB), 6, padding_idx=0), nn.GRU(6, 8), nn.Linear(8, 1)
        self._printed_shapes = False

    def forward(self, ids, lengths):
        if not self._printed_shapes:
            print("ids:", tuple(ids.shape))
            self._printed_shapes = True
        _, h = self.gru(pack_padded_sequence(self.emb(ids), lengths, batch_first=True, enforce_sorted=False))
        return self.fc(h[-1]).squeeze(1)


def packed_text(folder, pause):
    tokenize.cache_clear()
    reviews = [
        (f"{prefix} {adjective} {noun}", (adjective == "good") != prefix.startswith("not"))
        for prefix in ["", "very", "very very", "not", "not very"]
        for adjective in ["good", "bad"]
        for noun in ["film", "plot"]
    ]
    loader = DataLoader(
        reviews, batch_size=6, shuffle=True, collate_fn=collate_reviews, generator=torch.Generator().manual_seed(0)
    )
    trainer = Trainer(Sentiment(), nn.BCEWithLogitsLoss(), lr=1e-2, callbacks=[pause], dir=folder, **COMMON)
    trainer.fit(loader, epochs=3)
    return trainer


# Gradual pruning and adaptive clipping, by two callbacks that have a state_dict.


class MagnitudePruning(Callback):
    def __init__(self, final_sparsity, every):
        self.final_sparsity, self.every = final_sparsity, every
        self.masks, self.events = {}, []

    @torch.no_grad()
    def after_step(self, state):
        weights = {name: p for name, p in state.model.named_parameters() if p.ndim == 2}
        if state.step % self.every == 0:
            sparsity = self.final_sparsity * min(1.0, state.step / 12)
            self.masks = {name: w.abs() > w.abs().quantile(sparsity) for name, w in weights.items()}
            self.events.append({"step": state.step, "sparsity": sparsity, "at": datetime.now().isoformat()})
        for name, mask in self.masks.items():
            weights[name].mul_(mask)

    def state_dict(self):
        return {"masks": self.masks}

    def load_state_dict(self, saved):
        self.masks = saved["masks"]

    def settings(self):
        return {"final_sparsity": self.final_sparsity, "every": self.every}


class AutoClip(Callback):
    def __init__(self, percentile=50):
        self.percentile, self.norms = percentile, []

    def after_backward(self, state):
        params = list(state.model.parameters())
        self.norms.append(nn.utils.get_total_norm([p.grad for p in params]).item())
        nn.utils.clip_grad_norm_(params, np.percentile(self.norms, self.percentile))

    def state_dict(self):
        return {"norms": list(self.norms)}

    def load_state_dict(self, saved):
        self.norms = list(saved["norms"])


def pruning_and_autoclip(folder, pause):
    torch.manual_seed(0)
    callbacks = [AutoClip(), MagnitudePruning(0.5, every=3), pause]
    trainer = Trainer(mlp(), F.cross_entropy, torch.optim.Adam, lr=1e-2, callbacks=callbacks, dir=folder, **COMMON)
    trainer.fit(Batches(*blobs(), batch_size=8, shuffle=True), Batches(*blobs(9, seed=1), batch_size=None), epochs=4)
    return trainer


# A toy diffusion model in one class, with an endless stream of data and a stand-in for a tracker.


class OfflineTracker:
    def __init__(self, directory, config):
        self.id, self.config, self.summary = uuid.uuid4().hex, config, {}
        self.path = directory / f"{self.id}.jsonl"

    def log(self, **values):
        self.summary.update(values, _timestamp=time.time())
        with self.path.open("a") as f:
            print(json.dumps(self.summary), file=f)


class Ring(torch.utils.data.IterableDataset):
    def __iter__(self):
        rng = np.random.default_rng(0)
        while True:
            angle = rng.uniform(0, 2 * np.pi)
            yield np.array([np.cos(angle), np.sin(angle)], dtype=np.float32)


class DiffusionExperiment:
    def __init__(self, config):
        self.config = config
        self.tracker = OfflineTracker(config["io"]["workdir"], config)
        self.net = mlp(3, 16, 2, 0.0)
        self.smooth_loss = None

    @functools.cached_property
    def alpha_bar(self):
        return torch.cumprod(1 - torch.linspace(1e-3, 0.2, self.config["diffusion"]["T"]), 0)

    def p_losses(self, net, x0):
        T = self.config["diffusion"]["T"]
        t, noise = torch.randint(T, (len(x0), 1)), torch.randn_like(x0)
        xt = self.alpha_bar[t].sqrt() * x0 + (1 - self.alpha_bar[t]).sqrt() * noise
        loss = F.mse_loss(net(torch.cat([xt, t / T], dim=1)), noise)
        self.smooth_loss = loss.item() if self.smooth_loss is None else 0.9 * self.smooth_loss + 0.1 * loss.item()
        self.tracker.log(loss=self.smooth_loss)
        return loss

    def run(self, folder, *callbacks):
        self.trainer = Trainer(
            self.net, step=self.p_losses, lr=self.config["optim"]["lr"], callbacks=callbacks, dir=folder, **COMMON
        )
        self.trainer.fit(DataLoader(Ring(), batch_size=8), steps=self.config["optim"]["steps"])
        return self.trainer


def diffusion_experiment(folder, pause):
    config = {
        "diffusion": {"T": 20},
        "optim": {"lr": 5e-3, "steps": 12},
        "io": {"workdir": folder.parent, "launched": datetime.now().isoformat()},
    }
    torch.manual_seed(0)
    return DiffusionExperiment(config).run(folder, pause)


UNSEEDED = {"first_script", "homemade_loggers", "packed_text"}

PROGRAMS = {
    program.__name__: program
    for program in (
        first_script,
        argparse_and_meters,
        gpt_with_cached_mask,
        stateful_lstm,
        vae_with_kl_warmup,
        gan_with_pool,
        mean_teacher,
        replay_buffer,
        distillation_with_hooks,
        images_in_scratch_folder,
        lazy_file_forecast,
        homemade_loggers,
        lookahead_and_noam,
        table_with_torchmetrics,
        freeze_then_finetune,
        tiny_bert,
        contrastive_queue,
        packed_text,
        pruning_and_autoclip,
        diffusion_experiment,
    )
}
