"""State and settings in the many styles in which people write them."""

import sys
import warnings
from contextlib import suppress

import pytest
from support import PauseAt, assert_same

from nbtrain import ConfigError, load_checkpoint
from nbtrain.base import reach, relevance

SETUP = """
import collections, copy, itertools, random, numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler, default_collate
from nbtrain import Batches, Callback, Trainer
from nbtrain.testing import toy_data, toy_model
torch.manual_seed(0)
x, y = toy_data(24)
train, valid = Batches(x, y, batch_size=8, shuffle=True), Batches(x, (y + 1) % 3, batch_size=8)
model, optimizer, step, callbacks = toy_model(), None, None, []
def after(): pass
"""
FIT = """
trainer = Trainer(model, None if step else F.cross_entropy, optimizer, step=step, callbacks=[*callbacks, PAUSE],
                  seed=0, device="cpu", dir=FOLDER / "run", resume=True, progress=False, preflight=PREFLIGHT)
if SWEEPS: trainer.lr_find(train, steps=10, high=0.1)
trainer.fit(train, valid if VALIDATES else None, epochs=3)
after()
"""
READS_VALIDATION = {
    "the best weights, in memory": """
class Keep(Callback):
    def __init__(self): self.best, self.weights, self.epoch = 1e9, None, 0
    def on_valid_end(self, state):
        if (loss := state.history["valid/loss"][-1] + state.epoch) < self.best:
            self.best, self.epoch = loss, state.epoch
            self.weights = copy.deepcopy(state.model.state_dict())
callbacks = [keep := Keep()]
def after():
    assert keep.epoch == 1
    model.load_state_dict(keep.weights)
""",
    "the best weights, in a file": """
def write(net): torch.save(net.state_dict(), FOLDER / "best.pt")
class Keep(Callback):
    best = 1e9
    def on_valid_end(self, state):
        loss = state.history["valid/loss"][-1] + state.epoch
        is_best, self.best = loss < self.best, min(loss, self.best)
        if is_best: write(state.model)
callbacks = [Keep()]
def after(): model.load_state_dict(torch.load(FOLDER / "best.pt"))
""",
    "patience as a class's default": """
class Patience(Callback):
    waited = 0
    def on_valid_end(self, state):
        self.waited += 1
        if self.waited == 2: state.stop("enough")
callbacks = [Patience()]
""",
}
PROGRAMS = {
    "an optimizer that counts": """
class Shrinking(torch.optim.SGD):
    count, every = 0, 4
    def step(self):
        self.count += 1
        super().step()
        if self.count % self.every == 0:
            for p in self.param_groups[0]["params"]: p.data.mul_(0.9)
optimizer = Shrinking(model.parameters(), 0.1)
""",
    "a generator that is made on first use": """
class Noise:
    generator = None
    def __call__(self, rows):
        if self.generator is None: self.generator = torch.Generator().manual_seed(5)
        inputs, labels = default_collate(rows)
        return inputs + torch.randn(inputs.shape, generator=self.generator), labels
noise = Noise()
train, valid = (DataLoader(TensorDataset(x, y), 8, collate_fn=noise) for _ in range(2))
""",
    "losses that steer a sampler": """
rows, losses = TensorDataset(x, y, torch.arange(24)), np.ones(24)
train, valid = DataLoader(rows, 8, sampler=WeightedRandomSampler(losses, 24)), DataLoader(rows, 8)
losses = losses.copy()
def step(model, batch):
    each = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
    if model.training: losses[batch[2].numpy()] = each.detach().numpy()
    return each.mean()
class Steer(Callback):
    def on_epoch_end(self, state): train.sampler.weights = torch.tensor(losses)
callbacks = [Steer()]
""",
    "a library's object that gains attributes": """
from sklearn.preprocessing import StandardScaler
scaler = StandardScaler()
def step(model, batch):
    if model.training: scaler.partial_fit(batch[0].numpy())
    return F.cross_entropy(model(torch.tensor(scaler.transform(batch[0].numpy()))), batch[1])
""",
    "centres with an optimizer of their own": """
centres = nn.Embedding(3, 3)
second = torch.optim.SGD(centres.parameters(), 0.5, momentum=0.9)
def step(model, batch): return (model(batch[0]) - centres(batch[1])).square().mean()
class Move(Callback):
    def after_step(self, state): second.step(); second.zero_grad()
callbacks = [Move()]
""",
    "a mapping that loads its values": """
class Lazy(dict):
    def __getitem__(self, key): return 0.5
    def items(self): raise RuntimeError("this would load everything")
    values = __iter__ = items
scales = Lazy({1: None, 2: None})
def step(model, batch): return scales[1] * F.cross_entropy(model(batch[0]), batch[1])
""",
    "a long replay buffer": """
Move = collections.namedtuple("Move", "inputs label weight extra")
def move(n): return Move(x[n % 24].clone(), y[n % 24].clone(), np.full(1, n / 300), [n, None])
buffer = collections.deque(map(move, range(300)), maxlen=300)
def step(model, batch):
    buffer.append(move(random.randrange(99)))
    inputs, labels, weights, _ = zip(*random.sample(buffer, 8))
    loss = F.cross_entropy(model(torch.stack(inputs)), torch.stack(labels))
    return loss * float(sum(weights)[0]) * (1 + buffer[0].extra[0])
""",
}
EDITED = """
class Sign(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs): return inputs.sign()
    @staticmethod
    def backward(context, gradient): return gradient.clamp(-1, 1)
teacher, features, SCALE, CLASS_WEIGHTS = nn.Sequential(nn.Linear(4, 3), nn.LeakyReLU(0.1)), {}, 0.5, [1.0] * 100
teacher[1].register_forward_hook(lambda module, inputs, output: features.update(last=output.detach()))
model[0].weight.register_hook(lambda gradient: gradient * SCALE)
noise = np.random.default_rng(1)
def step(model, batch):
    teacher(batch[0])
    return F.mse_loss(Sign.apply(model(batch[0])), features["last"]) * sum(CLASS_WEIGHTS) * noise.random()
"""


def run(source, folder, pause=None, sweeps=False, validates=True, preflight=False):
    """The weights that the script ends with, and its warnings."""
    folder.mkdir(exist_ok=True)
    space = {"__name__": "__main__", "FOLDER": folder, "PAUSE": pause, "PREFLIGHT": preflight}
    space |= {"SWEEPS": sweeps, "VALIDATES": validates}
    with warnings.catch_warnings(record=True, action="always") as said, suppress(KeyboardInterrupt):
        exec(SETUP + source + FIT, space)
    return space["model"].state_dict(), [str(each.message) for each in said if each.category is UserWarning]


def check_resuming(source, folder, **options):
    expected = run(source, folder / "smooth", **options)[0]
    assert not run(source, folder / "bumpy", PauseAt(4), **options)[1]
    for _ in ("goes on", "is stored"):
        found, said = run(source, folder / "bumpy", **options)
        assert not said
        assert_same(found, expected)
    return expected


@pytest.mark.parametrize("name", READS_VALIDATION)
def test_what_follows_the_validations_resumes(name, tmp_path):
    check_resuming(READS_VALIDATION[name], tmp_path)


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_resumes_and_no_look_changes_it(name, tmp_path):
    expected = check_resuming(PROGRAMS[name], tmp_path)
    assert_same(run(PROGRAMS[name], tmp_path / "swept", sweeps=True, validates=False), (expected, []))


def test_a_long_buffer_is_stored_in_a_few_pieces(tmp_path):
    run(PROGRAMS["a long replay buffer"], tmp_path)
    inputs, *_ = load_checkpoint(tmp_path / "run")["carried"]["buffer"]["value"]["value"]["value"]
    assert inputs["value"]["value"].shape == (300, 4)


def test_a_library_collator_with_a_seed_resumes_in_another_process(tmp_path, monkeypatch):
    source = """
from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast
from tokenizers import Tokenizer, models
words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(9)}, "w0"))
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", mask_token="w1")
collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=5)
train, valid = DataLoader([{"input_ids": [2, 3, 4, 5]}] * 24, 8, collate_fn=collator), None
def step(model, batch): return model(batch["input_ids"].float()).square().mean()
"""
    expected = run(source, tmp_path / "smooth")[0]
    run(source, tmp_path / "bumpy", PauseAt(4), preflight=True)
    monkeypatch.setattr("os.getpid", lambda: 1_234_567)
    assert_same(run(source, tmp_path / "bumpy"), (expected, []))


@pytest.mark.parametrize(
    ("source", "old", "new", "words"),
    [
        (EDITED, "inputs.sign()", "inputs.round()", "Sign.forward was edited"),
        (EDITED, "clamp(-1, 1)", "clamp(0, 1)", "Sign.backward was edited"),
        (EDITED, "LeakyReLU(0.1)", "LeakyReLU(0.2)", "negative_slope was 0.1, is now 0.2"),
        (EDITED, "{}, 0.5", "{}, 2.0", "SCALE was 0.5, is now 2"),
        (EDITED, "[1.0] * 100", "[1.0, 5.0] + [1.0] * 98", "CLASS_WEIGHTS has changed"),
        (EDITED, "default_rng(1)", "default_rng(2)", "noise was seeded with 1, is now seeded with 2"),
        (PROGRAMS["an optimizer that counts"], "= 0, 4", "= 0, 5", "every was 4, is now 5"),
        (PROGRAMS["centres with an optimizer of their own"], "0.5,", "0.1,", "second.lr was 0.5, is now 0.1"),
        (PROGRAMS["a long replay buffer"], "maxlen=300", "maxlen=400", "buffer has changed"),
    ],
    ids=lambda each: "" if "\n" in each else each,
)
def test_an_edit_is_named(source, old, new, words, tmp_path):
    assert not run(source, tmp_path, validates=False)[1]
    (message,) = run(source.replace(old, new), tmp_path, validates=False)[1]
    assert words in message


@pytest.mark.parametrize("guard", ["True", "model.training"])
def test_an_iterator_that_validation_uses_up_is_named(guard, tmp_path):
    source = f"""
count = itertools.count(1)
def step(model, batch): return F.cross_entropy(model(batch[0]), batch[1]) / (next(count) if {guard} else 1)
"""
    said = [each for each in run(source, tmp_path)[1] if "cannot be put back" in each]
    assert [each.startswith("count is an iterator") for each in said] == ([True] if guard == "True" else [])


def test_layers_are_added_between_fits(tmp_path):
    within = """
class Grow(Callback):
    def on_epoch_end(self, state): model.append(nn.Linear(3, 3))
callbacks = [Grow()]
"""
    run(within, tmp_path, PauseAt(4))
    with pytest.raises(ConfigError, match=r"added layers to its model as it trained \(5.weight.*between two calls"):
        run(within, tmp_path)
    between = "trainer.fit(train, steps=2)\nmodel.append(nn.Linear(3, 3))\ntrainer.fit(train, valid if"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules[__name__], "FIT", FIT.replace("trainer.fit(train, valid if", between))
        check_resuming("", tmp_path)


@pytest.mark.parametrize("name", PROGRAMS)
def test_too_much_code_to_follow_is_taken_by_name(name, tmp_path, monkeypatch):
    monkeypatch.setattr(relevance.Relevance, "unfollowed", frozenset({"__main__"}))
    check_resuming(PROGRAMS[name], tmp_path, validates=False)


def test_an_edit_in_too_much_code_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(relevance, "_MOST_WORK", -1)
    run(EDITED, tmp_path)
    (message,) = run(EDITED.replace("{}, 0.5", "{}, 2.0").replace(".sign()", ".round()"), tmp_path)[1]
    assert "SCALE was 0.5, is now 2" in message and "Sign.forward was edited" in message


def test_a_package_that_an_installer_put_elsewhere_is_a_library(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "theirs-1.0.dist-info").mkdir()
    assert [reach.is_own_file(str(tmp_path / name / "layers.py")) for name in ("theirs", "mine")] == [False, True]
