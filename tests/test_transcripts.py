"""Tables from spreadsheets, transcripts against their symbols, and scripts that run from right to left."""

import csv
import io
import unicodedata

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from support import make_trainer
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader

from nbtrain import ConfigError, Preflight, PreflightError
from nbtrain.handwriting import CRNN, CTCStep, SymbolsTable, TableError, ToLine, ctc_preflight, line_loader, pad_collate
from nbtrain.handwriting import TextImageFromTextTableDataset as Table
from nbtrain.handwriting.direction import in_reading_order, on_the_page
from nbtrain.handwriting.symbols import text_of, tokens_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TEXTS = ["Le chat dort", 'Il dit "oui"', '"Non", dit-elle', "a, b"]


@pytest.fixture
def folder(tmp_path):
    for number in range(8):
        Image.effect_noise((160, 16), 60).save(tmp_path / f"l{number}.png")
    return tmp_path


def saved(rows, **options):
    csv.writer(file := io.StringIO(), delimiter="\t", **options).writerows(rows)
    return io.BytesIO(file.getvalue().encode())


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    "header, extra, options",
    [
        ([], [], {}),
        ([], ["", ""], {}),
        ([], ["checked"], {"column": 1}),
        ([["ID", "Transcription", "Status"]], ["checked"], {}),
        ([["Zeile", "Wortlaut", "Stand"]], ["checked"], {"column": "Wortlaut"}),
    ],
)
def test_a_spreadsheets_table_gives_its_transcripts(folder, header, extra, options, quoting):
    rows = [*header, *([f"l{number}", text, *extra] for number, text in enumerate(TEXTS))]
    assert Table(saved(rows, quoting=quoting), folder, **options).transcripts == TEXTS


def test_quotes_that_were_written_by_hand_stay(folder):
    texts = ['"Oui"', *TEXTS]
    assert Table([f"l{number}\t{text}" for number, text in enumerate(texts)], folder).transcripts == texts


def test_quotes_that_could_be_either_are_said_to_be(folder):
    lines = ['l0\t"Oui"', "l1\tnon"]
    with pytest.warns(UserWarning, match="line 1: the quotes may be"):
        assert Table(lines, folder).transcripts == ['"Oui"', "non"]
    assert [Table(lines, folder, quoted=each).transcripts[0] for each in (False, True)] == ['"Oui"', "Oui"]


@pytest.mark.parametrize(
    "lines", [["l0\tun mot", "l1\tdeux\tà voir"], ["l0\tun\tok", "l1\tdeux"], ["l0\tA\t1", "l1\tB\t2"]]
)
@pytest.mark.parametrize("on_bad", ["raise", "skip"])
def test_a_further_column_is_never_joined(folder, lines, on_bad):
    with pytest.raises(TableError, match=r"line \d: this row has 3 columns.*column=1"):
        Table(lines, folder, on_bad=on_bad)
    assert Table(lines, folder, column=1).transcripts == [line.split("\t")[1] for line in lines]


def test_a_header_finds_the_id_in_any_column_and_a_quoted_tab_is_a_blank(folder):
    assert Table(["status\ttext\tid", "ok\tle chat\tl0"], folder).transcripts == ["le chat"]
    assert Table(saved([["l0", "le\tchat"], ["l1", "dort"]]), folder).transcripts == ["le chat", "dort"]


@pytest.mark.parametrize(
    "line, words", [("l0,le chat", "commas"), ('"l0";"chat"', "semicolons"), ("chat\tl0", "not the first column")]
)
def test_another_layout_is_named(folder, line, words):
    with pytest.raises(TableError, match=words):
        Table([line], folder)


def test_other_troubles_of_cells_are_named(folder):
    with pytest.raises(TableError, match="line 2: a quote is not closed"):
        Table(saved([["l0", 'a "b"'], ["l1", "two\nlines"]]), folder)
    with pytest.raises(TableError, match="line 1: the transcript of 'l0' is empty"):
        Table(["l0\t\tchecked", "l1\tyes\tchecked"], folder, column=1)
    with pytest.raises(TableError, match="line 2: the transcript of 'l1' is empty"):
        Table(["l0\tle chat\t", "l1\t\tillegible"], folder)
    with pytest.warns(UserWarning, match="line 1: a tab is read as a blank"):
        Table(["l0 le chat\tchecked"], folder)
    with pytest.raises(TableError, match="no column 'text'"):
        Table(["l0\tyes"], folder, column="text")
    with pytest.raises(ConfigError, match="column="):
        Table(["l0\tyes"], folder, column=0)


def checked(folder, texts, symbols, **options):
    step = CTCStep(symbols, **options)
    trainer = make_trainer(
        CRNN(symbols.classes, 16, (2, 2), 2, 1), None, step=step, preflight=ctc_preflight(step, Preflight())
    )
    return trainer.check(line_loader(Table([f"l{n} {text}" for n, text in enumerate(texts)], folder, ToLine(16))))


RAW = ["le chat dort", "une souris passe", "demain matin", "rien encore"]
TOKENISED = [" ".join(tokens_of(text)) for text in RAW]
made = SymbolsTable.from_transcripts


@pytest.mark.parametrize(
    "texts, symbols, status, words",
    [
        (RAW, made(RAW), "passed", ""),
        (TOKENISED, made(TOKENISED, tokenized=True), "passed", ""),
        ([*RAW, "le zoo"], made(RAW), "failed", "'z' (<lines>, line 5)"),
        ([*TOKENISED, "le chat"], made(TOKENISED, tokenized=True), "failed", "looks like raw text"),
        (TOKENISED, made(RAW), "failed", "tokenized=True"),
        (TOKENISED, made(TOKENISED), "warning", "look tokenised"),
        ([*RAW, TOKENISED[0]], made([*RAW, TOKENISED[0]]), "warning", "line 5 is tokenised"),
        (RAW, made(RAW, tokenized=True), "warning", "each word is read as one symbol"),
        (["e \u0301 t"], SymbolsTable.read(["<ctc> 0", "é 1", "t 2", "e 3"], tokenized=True), "failed", "decomposed"),
        (["è"], SymbolsTable.read(["<ctc> 0", "e 1", "\u0301 2"]), "failed", "lacks COMBINING GRAVE ACCENT"),
    ],
)
def test_every_transcript_is_checked_against_the_symbols(folder, texts, symbols, status, words):
    result = checked(folder, texts, symbols)["ctc_symbols"]
    assert result.status == status and words in str(result)


def test_the_default_preflight_checks_the_rows_that_are_drawn_from_any_table(folder):
    tables = [
        Table([f"l{n} {text}" for n, text in enumerate(texts)], folder, ToLine(16)) for texts in (RAW, ["le", "zoo"])
    ]
    step, both = CTCStep(made(RAW)), ConcatDataset(tables)
    trainer = make_trainer(CRNN(step.symbols.classes, 16, (2, 2), 2, 1), None, step=step)
    with pytest.raises(PreflightError, match=r"'z' \(<lines>, line 2\)") as caught:
        trainer.fit(DataLoader(both, 5, collate_fn=pad_collate), epochs=1)
    assert [each.name for each in caught.value.report.problems] == ["ctc_symbols"]
    assert (
        trainer.check(DataLoader(both, 5, sampler=range(5), collate_fn=pad_collate))["ctc_symbols"].status == "passed"
    )


class Reads(nn.Module):
    """Sees these `labels` in each image, from its left."""

    def __init__(self, labels, classes):
        super().__init__()
        frames = torch.tensor([each for label in labels for each in (label, 0)])
        self.scores = nn.Parameter(30 * F.one_hot(frames, classes).float()[:, None])

    def forward(self, images, widths):
        return self.scores


def result_of(step, text, seen):
    batch = {"id": ["a"], "img": torch.zeros(1, 1, 4, 4), "sizes": torch.tensor([[4, 4]]), "txt": [text]}
    return step(Reads([step.symbols[each] for each in seen], step.symbols.classes), batch)


def test_a_table_with_decomposed_accents_trains_and_reads_composed_text():
    step = CTCStep(SymbolsTable.read(["<ctc> 0", "e 1", "t 2", "\u0301 3"]))
    result = result_of(step, "été", unicodedata.normalize("NFD", "été"))
    assert result["loss"] < 1e-3 and result["outputs"] == result["targets"] == ["été"]


HEBREW, ON_THE_PAGE = "שנת 48 טובה", "הבוט 48 תנש"


@pytest.mark.parametrize("tokenized", [False, True])
def test_right_to_left_text_is_trained_in_the_pages_order_and_read_in_its_own(tokenized):
    text = " ".join(tokens_of(HEBREW)) if tokenized else HEBREW
    result = result_of(CTCStep(made([text], tokenized), right_to_left=True), text, tokens_of(ON_THE_PAGE))
    assert result["loss"] < 1e-3 and result["outputs"] == result["targets"] == [HEBREW]


def test_without_the_option_such_text_gets_a_warning(folder):
    symbols = made(["abc", HEBREW])
    assert "line 2" in checked(folder, ["abc", HEBREW], symbols)["ctc_direction"].message
    for answer in (True, False):
        assert not checked(folder, [HEBREW], symbols, right_to_left=answer)["ctc_direction"].is_problem
    with pytest.warns(UserWarning, match="right_to_left=True"):
        result_of(CTCStep(symbols), HEBREW, tokens_of(HEBREW))


@pytest.mark.parametrize(
    "text",
    [
        "plain text (1).",
        "שָׁלוֹם, עוֹלָם!",
        "ראה (עמוד 12-14) שם",
        "הוא אמר hello world והלך לדרכו",
        "في عام ١٩٤٨ كان السعر 3.5 دينار",
        "بلغت النسبة 25% فقط",
        "سال ۱۴۰۲ می\u200cرود",
        "He wrote שלום עולם twice.",
    ],
)
def test_the_pages_order_goes_back_to_the_reading_order(text):
    tokens = tokens_of(text)
    assert text_of(in_reading_order(on_the_page(tokens))) == text_of(tokens)


def test_a_symbol_of_several_characters_moves_as_one():
    tokens = ["لا", "م", "<space>", "<unk>", "<space>", "ب"]
    assert on_the_page(tokens) == tokens[::-1]
