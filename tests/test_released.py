"""Runs that a release writes, here and now, resume to the very bits that it reaches itself.

The fixtures of test_stored_runs.py come from another machine, so they can only be held to close values.
"""

import io
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import released_programs
import torch
from released_programs import PAUSES, PROGRAMS, outcome
from support import assert_same

from nbtrain import load_run

RELEASES = ["2dbf2fa"]


@pytest.fixture(scope="module", params=RELEASES)
def written(request, tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("released"), Path(__file__).parents[1]
    command = ["git", "archive", "--format=zip", request.param, "nbtrain"]
    archive = subprocess.run(command, cwd=root, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone's history does not reach {request.param}")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    script = shutil.copy(released_programs.__file__, folder)  # so that it imports the nbtrain beside it
    environment = {**os.environ, "OMP_NUM_THREADS": str(torch.get_num_threads())}
    subprocess.run([sys.executable, script, folder, root / "tests/fixtures/format-2"], check=True, env=environment)
    return folder


def test_they_resume_to_the_same_bits_with_no_new_warning(written):
    for name, program in PROGRAMS.items():
        expected = torch.load(written / name / "outcome.pt")
        known = set(expected.pop("warnings"))
        for pause in (None, *PAUSES, "afresh"):
            folder = written / name / str(pause)
            if pause != "afresh":
                assert load_run(folder).status == ("interrupted" if pause else "finished")
            found = outcome(program, folder)
            assert set(found.pop("warnings")) <= known, (name, pause)
            for new, old in zip(found["settings"], expected["settings"]):
                if "reads" not in old["environment"]:  # the first release did not record it
                    new["environment"].pop("reads", None)
            assert_same(found, expected, f"{name}, paused at {pause}")


def test_a_checkpoint_without_its_frozen_weights_is_refused(written):
    assert "newer than this nbtrain" in (written / "lean.txt").read_text()
