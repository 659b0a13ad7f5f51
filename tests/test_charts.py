"""What the browser is sent: charts, readings and the table, of a history that grows."""

import base64
import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from nbtrain import Best
from nbtrain.core.history import History
from nbtrain.core.view import View
from nbtrain.display import thinning
from nbtrain.display.charts import chart_of, topics
from nbtrain.display.digest import Digest
from nbtrain.display.pictures import MOST_CHARTS, close_up, overview, tiles
from nbtrain.display.readings import readings_of
from nbtrain.display.result import result_bundle
from nbtrain.display.table import MOST_COLUMNS, GrowingTable, cells, columns

LOSSES = ["step/loss", "valid/loss"]


def growing(steps, seed=0, every=7):
    "A view after each step of a made-up fit, with NaNs, changes of the rate, events and a value that is often missing."
    random, rate = np.random.default_rng(seed), 0.1
    view = View("fit-1", History(), [], monitor=Best(mode="min"))
    for step in range(1, steps + 1):
        rate *= random.choice([1, 0.999, 0.5, 2], p=[0.49, 0.49, 0.01, 0.01])
        values = {"step/loss": math.nan if random.random() < 0.01 else random.random(), "step/lr": rate}
        if step % every == 0:
            values |= {"epoch": step // every, "step": step, "valid/loss": round(random.random(), 2)}
        if random.random() < 0.05:
            values["rare"] = step
            view.events.append({"kind": "skip", "step": step, "message": "skipped"})
        for key, value in values.items():
            view.history.add(key, step, value)
        yield view


def rows_of(html):
    return [re.findall("<td>(.*?)</td>", row) for row in re.findall("<tr.*?</tr>", html) if "<td>" in row]


@pytest.mark.parametrize("seed", range(3))
def test_what_is_drawn_bit_by_bit_is_what_would_be_drawn_at_once(seed):
    digest, table, random = None, GrowingTable(), np.random.default_rng(seed)
    for view in growing(2000, seed):
        if random.random() < 0.1:
            (digest := digest or Digest(view)).read(view)
            drawn = [close_up(view, digest, title, keys) for title, keys in topics([view]).items()]
            blocks = table.read(view, digest.best_step)
            assert digest.best_step == view.best_step()
            if random.random() < 0.2:
                assert drawn == [close_up(view, Digest(view), title, keys) for title, keys in topics([view]).items()]
                at_once = GrowingTable().read(view, view.best_step())
                assert rows_of("".join(blocks.values())) == rows_of("".join(at_once.values()))


def test_the_table_has_the_history_s_points():
    *_, view = growing(300)
    keys = columns(view)
    for row, point in zip(cells(view, keys, 0, view.rows), view.history.points(), strict=True):
        shown = [float(cell.replace(",", "")) if cell else None for cell in re.findall("<td>(.*?)</td>", row)]
        assert shown[:-1] == [point.get(key) for key in ("epoch", "step", *keys)]


def test_a_refresh_reads_and_sends_no_more_at_a_million_steps(monkeypatch):
    read, buckets, sizes = [], thinning._buckets, []
    monkeypatch.setattr(thinning, "_buckets", lambda *given: read.append(given[2] - given[1]) or buckets(*given))
    for length in (3000, 1_000_000):
        view = View("long", History())
        view.history.add("step/loss", 1, 1)
        view.history["step/loss"].steps.extend(range(2, length))
        view.history["step/loss"].values.frombytes(np.random.default_rng(0).uniform(1, 2, length - 2).tobytes())
        close_up(view, digest := Digest(view), "loss", LOSSES[:1])
        view.history.add("step/loss", length, 77)
        read.clear()
        sizes.append(len(html := close_up(view, digest, "loss", LOSSES[:1])))
        assert sum(read) < 5000 and f"step {length:,}\ntrain 77" in html
    assert sizes[1] < 1.3 * sizes[0] < 50_000


@pytest.mark.parametrize("steps", [1, 7, 50, 5000])
def test_a_reading_is_a_recorded_value(steps):
    *_, view = growing(steps)
    keys = topics([view])["loss"]
    readings = readings_of(view, keys, chart_of(view, "loss", keys), 40)
    assert min(steps, 30) <= len(readings) <= 41
    for step, words in readings.items():
        title, *lines = words.replace(",", "").splitlines()
        assert title == f"step {step}" and len(lines) == len(keys)
        for key, line in zip(keys, lines):
            value, at = re.fullmatch(r"\w+ (\S+)(?: \(step (\d+)\))?", line).groups()
            series = view.history[key]
            assert value == f"{series[series.steps.index(int(at or step))]:.4g}"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [
        [math.nan] * 3,
        [0.0] * 3,
        [-5, 1e308, -1e308],
        [1e-320, 1.0],
        [2.0, 2 + 1e-15],
        [1e-320] * 2,
        [math.inf, 1e-90, 1e90],
    ],
)
def test_any_numbers_make_a_picture(values):
    view = View("odd", History(), monitor=Best(mode="min"))
    for step, value in enumerate(values * 300, start=1):
        for key in LOSSES:
            view.history.add(key, step, value)
    close_up(view, Digest(view), "loss", LOSSES)
    picture = base64.b64decode(re.search('base64,(.*?)"', tiles(view, Digest(view), {"loss": LOSSES}))[1])
    for path in ElementTree.fromstring(picture).iterfind(".//{*}path"):
        assert all(0 <= int(number) <= 1000 for number in re.findall(r"-?\d+", path.get("d")))


def wide(metrics):
    view = View("wide", History(), status="finished", monitor=Best(f"valid/m{metrics - 1}", mode="max"))
    for source in ("train", "valid"):
        for key in ("loss", *(f"m{number}" for number in range(metrics))):
            view.history.add(f"{source}/{key}", 1, 0.5)
    view.history.add("epoch", 1, 1)
    view.history.add("step", 1, 1)
    return view


def test_the_monitor_comes_first_and_nothing_is_dropped():
    html = result_bundle(view := wide(12), "")["text/html"]
    header = re.findall("<th>(.*?)</th>", html)
    assert header[2:4] == ["valid/m11", "valid/loss"] and set(header) > set(view.history)
    assert [key.startswith("valid/") for key in header[2:-2]] == [True] * 13 + [False] * 13
    assert re.findall('alt="(.*?)"', html)[:2] == ["loss", "m11"] and html.count("<img") == 13 and "Not " not in html
    assert sum(axes.get_visible() for axes in overview(view).axes) == 13


def test_what_has_no_room_is_named():
    html = result_bundle(wide(70), "")["text/html"]
    assert html.count("<img") == MOST_CHARTS and 'alt="m69"' in html and "Not drawn: 11 charts (m58" in html
    assert f"Not shown: {142 - MOST_COLUMNS} columns (valid/m58" in html

    table = GrowingTable()
    for view in growing(12_000, every=1):
        if view.rows % 500 == 0:
            rows = rows_of("".join(table.read(view, None).values()))
            assert len(rows) <= table.MOST_ROWS and (len(rows) == view.rows or view.rows > table.MOST_ROWS)
    assert f"the first {12_000 - len(rows):,} validations" in table.note and rows[-1][1] == "12,000"
