"""Tables and images as people save them, CTC against torch's own, and the whole through a trainer."""

import codecs
import io
import math
import os
import unicodedata
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from support import PauseAt, assert_same, learned, make_trainer, numbers
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from nbtrain import Batches, ConfigError, DatasetError, PreflightError
from nbtrain.handwriting import (
    CRNN,
    CTCLoss,
    CTCStep,
    SymbolsTable,
    TableError,
    ToLine,
    cer,
    ctc_preflight,
    line_loader,
    wer,
)
from nbtrain.handwriting import TextImageFromTextTableDataset as Table
from nbtrain.handwriting.images import aspect_of, open_image
from nbtrain.handwriting.lines import numbered_lines

ROWS = {"a1": "déjà vu #2", "é2": "10\u00a0m²\u00a0", "sub/a3": "日本語 مرحبا ﬁn\u2028x"}
CLEAN = "".join(f"{id} {text}\n" for id, text in ROWS.items())
PAGE = np.linspace(0, 255, 16 * 48).reshape(16, 48).round().astype(np.uint8)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sub").mkdir()
    for id in ROWS:
        Image.fromarray(PAGE).save(tmp_path / unicodedata.normalize("NFD", f"{id}.png"))
    return tmp_path


SAVED = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no last newline": CLEAN[:-1].encode(),
    "tabs": CLEAN.replace(" ", "\t").encode(),
    "blanks": ("\n  # a comment\n" + CLEAN.replace("\n", " \t\n\n ").replace("a1 ", "a1   ")).encode(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16, no mark": CLEAN.encode("utf-16-le"),
    "decomposed": unicodedata.normalize("NFD", CLEAN).encode(),
    "joined files": b"".join(f"{line}\n".encode("utf-8-sig") for line in CLEAN.split("\n")),
}


@pytest.mark.parametrize("form", SAVED)
def test_tables_read_the_same_however_they_were_saved(folder, form):
    (path := folder / "table.txt").write_bytes(SAVED[form])
    sources = [path, str(path), io.BytesIO(SAVED[form])]
    if "16" not in form:
        sources += [io.StringIO(SAVED[form].decode()), SAVED[form].decode().split("\n")]
    for source in sources:
        assert {item["id"]: item["txt"] for item in Table(source, folder)} == ROWS


UNICODE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def lines_of(contents: bytes, encoding: str = "utf8") -> list[str]:
    return [line for _, line in numbered_lines(io.BytesIO(contents), encoding)]


@pytest.mark.parametrize("saved_as", UNICODE)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_unicode_needs_no_encoding_argument(saved_as: str, end: str) -> None:
    latin, indic = ["a1 ok", "é2 déjà"], ["a1 नमस्ते दुनिया", "a2 வணக்கம்", "a3 😀 ∑"]
    for rows in (latin, indic, ["стр1 привет"], ["一1 日本語の行", "二2 次の行"], ["ص1 مرحبا بالعالم"] * 3000):
        for mark in ("", "\ufeff"):
            assert lines_of((mark + end.join(rows) + end).encode(saved_as)) == rows


@pytest.mark.parametrize("saved_as", UNICODE)
@pytest.mark.parametrize("row", ["стр1 привет", "一 二", "😀 1"])
def test_a_mark_outranks_the_named_encoding_which_outranks_zero_bytes(saved_as: str, row: str) -> None:
    for named in ("cp1252", *UNICODE):
        assert lines_of(f"\ufeff{row}".encode(saved_as), named) == [row]
    assert lines_of(row.encode(saved_as), saved_as) == [row]


@pytest.mark.parametrize(
    "saved_as, text", [("cp1252", "déjà"), ("cp1251", "привет"), ("cp1256", "مرحبا"), ("shift_jis", "日本語")]
)
def test_a_code_page_is_read_if_named_and_never_guessed(saved_as: str, text: str) -> None:
    contents = f"a1 ok\ra2 {text}\r".encode(saved_as)
    assert lines_of(contents, saved_as) == ["a1 ok", f"a2 {text}"]
    with pytest.raises(TableError, match="line 2: .*name its encoding"):
        lines_of(contents)


@pytest.mark.parametrize("named", ["utf8", "cp1252", "utf-16"])
@pytest.mark.parametrize("row", ["a b", "a " + "日本語" * 100], ids=["tiny", "few zero bytes"])
def test_utf16_is_read_however_few_its_zero_bytes(named: str, row: str) -> None:
    assert lines_of(f"{row}\n".encode("utf-16-le"), named) == lines_of(f"{row}\n".encode("utf-16-be"), named) == [row]


def test_a_binary_file_needs_only_a_read_method() -> None:
    file = SimpleNamespace(read=io.BytesIO("a1 café\n".encode("utf-16")).read)
    assert list(numbered_lines(file)) == [(1, "a1 café")]


def test_a_file_that_is_no_table_is_refused_early_and_left_open() -> None:
    for contents in (b"x" * 10**7, bytes(10**7), bytes(range(256)) * 10**4):
        file = io.BytesIO(contents)
        with pytest.raises(TableError, match="line 1"):
            list(numbered_lines(file))
        assert file.tell() < 10**6
    with pytest.raises(ConfigError, match="unknown"):
        list(numbered_lines(file := io.BytesIO(b"a1 ok"), "no such"))
    assert not file.closed


@pytest.mark.parametrize(
    "contents, words",
    [
        (b"a1 ok\na1 again\n", "line 2: the id 'a1' is a duplicate of line 1"),
        (b"a1 ok\n\nsub/a3 \t\n", "line 3: the transcript of 'sub/a3' is empty"),
        (b"a1 ok\nnone here\n", "line 2: there is no image for 'none'"),
        (b"a1 ok\nsub/../a1 elsewhere\n", "line 2: there is no image"),
        (b"a1 ok\r\nsub/a3 caf\xe9\r\n", "line 2: it has bytes that are not"),
        (b"a1 ok\nsub/a3 " + b"x" * 10**7, "line 2: longer than 100,000"),
        (b"# nothing\n\n", "no usable rows"),
    ],
    ids=range(7),
)
def test_a_bad_row_is_reported_with_its_file_and_line(folder, contents, words):
    (path := folder / "table.txt").write_bytes(contents)
    with path.open(encoding="utf8") as opened:
        for source in (path, opened):
            with pytest.raises(TableError, match=f"table.txt.*{words}"):
                Table(source, folder)


def test_bad_rows_are_skipped_only_on_request_and_never_in_silence(folder):
    with pytest.warns(UserWarning, match="line 2: there is no image"):
        assert Table(["a1 ok", "none here"], folder, on_bad="skip").ids == ["a1"]
    (folder / "old.txt").write_bytes("a1 café".encode("cp1252"))
    assert Table(folder / "old.txt", folder, encoding="cp1252")[0]["txt"] == "café"


def test_folders_then_extensions_decide_which_image(tmp_path):
    for name in ("one/a.tif", "two/a.jpg", "two/b.bmp", "two/b.PNG", "two/c.d.pgm"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(PAGE).save(tmp_path / name)
    table = Table(["a x", "b x", "b.bmp x", "c.d x"], [tmp_path / "one", tmp_path / "two"])
    assert [os.path.relpath(path, tmp_path) for path in table.paths] == [
        "one/a.tif",
        "two/b.PNG",
        "two/b.bmp",
        "two/c.d.pgm",
    ]


def test_a_large_table_lists_its_folder_once(tmp_path, monkeypatch):
    listings, scandir = [], os.scandir
    for number in range(3000):
        (tmp_path / f"{number}.png").touch()
    monkeypatch.setattr(os, "scandir", lambda path: listings.append(path) or scandir(path))
    assert len(Table((f"{number} text" for number in range(3000)), tmp_path)) == 3000 and len(listings) == 1


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return Image.fromarray(PAGE).transpose(Image.Transpose.ROTATE_90), {"exif": exif, "quality": 100}


IMAGES = {
    "rgb.bmp": lambda: (Image.fromarray(PAGE).convert("RGB"), {}),
    "rgb.ppm": lambda: (Image.fromarray(PAGE).convert("RGB"), {}),
    "palette.png": lambda: (Image.fromarray(PAGE).convert("P"), {}),
    "ink on nothing.png": lambda: (Image.merge("LA", [Image.new("L", (48, 16)), Image.fromarray(255 - PAGE)]), {}),
    **{f"deep.{kind}": lambda: (Image.fromarray(PAGE.astype(np.uint16) * 257), {}) for kind in ("png", "tif")},
    "deep.pgm": lambda: (Image.fromarray(PAGE.astype(np.int32) * 257), {}),
    "turned.jpg": turned,
    "turned.png": turned,
    "turned.tif": lambda: (turned()[0], {"exif": turned()[1]["exif"]}),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images_open_as_the_same_grey(tmp_path, name):
    image, options = IMAGES[name]()
    image.save(tmp_path / name, **options)
    assert np.abs(np.asarray(open_image(tmp_path / name), dtype=int) - PAGE).max() <= 2
    assert aspect_of(tmp_path / name) == 3


@pytest.mark.parametrize("contents, words", [(b"not an image", "cannot be used"), (b"P5 9000 9000 255 ", "pixels")])
def test_a_damaged_or_huge_image_is_named(tmp_path, contents, words):
    (tmp_path / "a1.pgm").write_bytes(contents)
    with pytest.raises(DatasetError, match=f"line 1: .*a1.pgm.*{words}"):
        Table(["a1 text"], tmp_path)[0]


def test_symbols_round_trip_and_errors_name_the_line(folder):
    symbols = SymbolsTable.from_transcripts(ROWS.values())
    symbols.write(folder / "syms.txt")
    assert SymbolsTable.read(folder / "syms.txt") == symbols
    assert all(symbols.decode(symbols.encode(text)) == text for text in ROWS.values())

    tokens = SymbolsTable.read(["<ctc>\t0", "<space> 1", "ch 2", "# 5"], tokenized=True)
    assert tokens.encode("ch <space>  #") == [2, 1, 5] and tokens.classes == 6
    with pytest.raises(TableError, match="line 2: .*'sh' is not in"):
        Table(["", "a1 ch sh"], folder, txt_transform=tokens.encode)[0]
    for lines in (["a 1", "a 2"], ["a 1", "b"], ["a 1", "b -2"]):
        with pytest.raises(TableError, match="line 2"):
            SymbolsTable.read(lines)


@pytest.mark.filterwarnings("ignore:CTC leaves out")
@pytest.mark.parametrize("average_frames", [False, True])
def test_the_loss_is_torchs_on_the_samples_that_fit(average_frames):
    torch.manual_seed(0)
    scores, lengths, labels = torch.randn(6, 4, 5), [3, 6, 2, 4], [[1, 1], [4, 0, 1], [3, 3], []]
    expected = torch.zeros(4)
    for index in (0, 1, 3):
        own, target = scores[: lengths[index], index].log_softmax(1), torch.tensor(labels[index], dtype=torch.long)
        expected[index] = F.ctc_loss(own, target, [len(own)], [len(target)], 2, "sum") / len(own) ** average_frames
    for form in [(scores, lengths), pack_padded_sequence(scores, lengths, enforce_sorted=False)]:
        for reduction, value in {"none": expected, "sum": expected.sum(), "mean": expected.sum() / 3}.items():
            torch.testing.assert_close(CTCLoss(reduction, average_frames, blank=2)(form, labels), value)
    with pytest.raises(ValueError, match="the blank"):
        CTCLoss()(scores, labels)


class Frames(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).transpose(0, 1)


@pytest.mark.filterwarnings("ignore:CTC leaves out")
def test_left_out_samples_weigh_nothing_and_still_count_as_errors():
    labels = [[1], [1, 2, 1, 2], [2, 2, 2], [1, 1, 1], [2, 1], [1, 1]]

    def trained(size, accumulate):
        torch.manual_seed(0)
        trainer = make_trainer(Frames(4, 3), CTCLoss(), torch.optim.SGD, lr=0.5, accumulate=accumulate, metrics=[cer])
        data = Batches(torch.randn(6, 3, 4), labels, batch_size=size)
        history = trainer.fit(data, epochs=2).history
        return trainer.model.weight, [*history["train/loss"], *history["train/cer"], *trainer.evaluate(data).values()]

    torch.testing.assert_close(trained(2, 3), trained(6, 1))
    assert all(map(math.isfinite, trained(2, 1)[1]))


def test_error_rates_are_totals():
    assert cer(["", "abcd"], ["x", "abcd"]) == 1 / 5 and wer(["a\u00a0b c"], ["a b c"]) == 2 / 3
    assert wer([[1, 9, 2, 2]], [[1, 9, 2]], space=9) == 1 / 2


@pytest.fixture
def lines(tmp_path):
    noise = np.random.default_rng(0)
    for number in range(12):
        Image.fromarray(noise.integers(0, 256, (16, 8 if number == 5 else 60 + 5 * number), np.uint8)).save(
            tmp_path / f"{number}.png"
        )
    rows = [f"{number} {'ab'[number % 2]}b a{'b' * (number % 3)}" for number in range(12)]
    return Table(rows[:9], tmp_path, ToLine(16, distort=True)), Table(rows[9:], tmp_path, ToLine(16))


def recogniser(symbols, **options):
    torch.manual_seed(0)
    step, model = CTCStep(symbols), CRNN(symbols.classes, 16, (4, 4), hidden=8)
    return make_trainer(model, None, step=step, metrics=[cer, wer], preflight=ctc_preflight(step), **options)


def test_a_recogniser_resumes_exactly_and_names_a_narrow_line_once(tmp_path, lines):
    def script(folder, strike=None):
        trainer = recogniser(SymbolsTable.from_transcripts(lines[0].transcripts), dir=folder, resume=True)
        loaders = line_loader(lines[0], 2, shuffle=True, num_workers=1), line_loader(lines[1])
        return numbers(trainer.fit(*loaders, epochs=3, callbacks=[strike])), learned(trainer)

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)  # from Python 3.12 on, of forking beside a thread
        expected = script(tmp_path / "smooth")
        preflight, loss = (str(warning.message) for warning in said)
        with pytest.raises(KeyboardInterrupt):
            script(tmp_path / "bumpy", PauseAt(7))
        assert_same(script(tmp_path / "bumpy"), expected)
    assert "ctc_narrow_samples" in preflight and loss.endswith("labels: 5.")


def test_the_blank_among_the_targets_blocks_the_fit(lines):
    with pytest.raises(PreflightError, match="'a' has the blank's label"):
        recogniser(SymbolsTable.read(["a 0", "b 1", "<space> 2"])).fit(line_loader(lines[0]), epochs=1)
