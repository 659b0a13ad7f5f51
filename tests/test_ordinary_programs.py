"""Programs that were written apart from the library resume exactly, and in silence."""

import shutil
import warnings

import pytest
from ordinary_programs import PROGRAMS, UNSEEDED
from support import PauseAt, assert_same, learned, seed_everything

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_resumes_to_the_same_bits_with_no_alarm(name, tmp_path):
    def script(place, pause=None, seed=0):
        (tmp_path / place).mkdir(exist_ok=True)
        seed_everything(seed if name in UNSEEDED else 0)
        return PROGRAMS[name](tmp_path / place / "run", pause)

    with warnings.catch_warnings(action="ignore"):
        expected = learned(script("smooth"))
    with pytest.raises(KeyboardInterrupt):
        script("bumpy", PauseAt(5))
    assert_same(learned(script("bumpy", seed=1)), expected)
    shutil.move(tmp_path / "bumpy", tmp_path / "moved")
    trainer = script("moved", seed=2)
    assert_same(learned(trainer), expected)
    assert not [event for run in trainer.runs for event in run.events if event["kind"] in ("edit", "outdated")]
