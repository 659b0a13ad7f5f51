"""The live view in real JupyterLab, on loopback, driven by Chromium.

With NBTRAIN_SCREENSHOTS set to a folder, this leaves screenshots there.
"""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import nbformat
import pytest

CHROMIUM = os.environ.get("NBTRAIN_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
MISSING = [name for name in ("playwright", "jupyterlab") if find_spec(name) is None] + ["Chromium"] * (not CHROMIUM)
pytestmark = pytest.mark.skipif(
    bool(MISSING) and not os.environ.get("NBTRAIN_NEEDS_BROWSER"),
    reason=f"the browser test needs {' and '.join(MISSING)}: install chromium, then run `make browser`",
)
PATIENCE = 120_000  # milliseconds; it waits for things to appear, and never for a time to pass
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

SETUP = """\
import os, time, torch.nn.functional as F
from nbtrain import Batches, Callback, Trainer, accuracy
from nbtrain.display.pace import Pace
from nbtrain.testing import toy_data, toy_model

Pace.SAVED = 600  # drawing time in hand, or the second tab's turn is a minute away

class Notes(Callback):
    panel_title = "<i>notes</i>"
    def panel(self, state):
        return f"<b>seen</b> $x$ {state.step}"
    def after_step(self, state):
        time.sleep(0.03)  # leaves the processor to the browser
    def on_epoch_end(self, state):
        return os.path.exists("enough")

train, valid = Batches(*toy_data(), batch_size=8, shuffle=True), Batches(*toy_data(seed=1), batch_size=None)
trainer = Trainer(toy_model(), F.cross_entropy, metrics={"acc": accuracy}, seed=0, callbacks=[Notes()])"""


@contextmanager
def jupyterlab(folder):
    "The address of a JupyterLab that serves `folder`, keeps all its files there, and looks nothing up."
    names = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = {**os.environ, **{name: str(folder / ".home" / name) for name in names}}
    token = secrets.token_hex()
    options = {
        "ServerApp.ip": "127.0.0.1",
        "ServerApp.port": 0,
        "ServerApp.root_dir": folder,
        "ServerApp.allow_root": True,
        "IdentityProvider.token": token,
        "LabApp.open_browser": False,
        "LabApp.expose_app_in_browser": True,
        "LabApp.news_url": None,
        "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "LabApp.extension_manager": "readonly",
    }
    settings = folder / ".home/JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    command = [sys.executable, "-m", "jupyterlab", *(f"--{key}={value}" for key, value in options.items())]
    with (folder / "lab.log").open("w") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        runtime = Path(environment["JUPYTER_RUNTIME_DIR"])
        while not list(runtime.glob("jpserver-*-open.html")):  # written after the file with the port
            assert server.poll() is None, (folder / "lab.log").read_text()
            time.sleep(0.1)
        port = json.loads(next(runtime.glob("jpserver-*.json")).read_text())["port"]
        yield f"http://127.0.0.1:{port}/lab/tree/fit.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait()


class Lab:
    "One notebook, open in the browser."

    def __init__(self, page):
        self.page = page

    def do(self, command, **arguments):
        self.page.evaluate(
            "([name, given]) => { window.jupyterapp.commands.execute(name, given) }", [command, arguments]
        )

    def until(self, condition):
        "Wait for a `condition` on the notebook's `panel`."
        self.page.wait_for_function(
            f"() => {{ const panel = window.jupyterapp?.shell.currentWidget; return {condition} }}"
        )

    def run(self, number):
        self.page.evaluate("n => { window.jupyterapp.shell.currentWidget.content.activeCellIndex = n }", number)
        self.do("notebook:run-cell")
        return self.output(number)

    def output(self, number):
        return self.page.locator(".jp-CodeCell").nth(number).locator(".jp-OutputArea")

    def theme(self, name):
        self.do("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.wait_for_selector(f'body[data-jp-theme-name="JupyterLab {name}"]', state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def shoot(self, name, number):
        for theme in ("Dark", "Light") if (folder := os.environ.get("NBTRAIN_SCREENSHOTS")) else ():
            self.theme(theme)
            self.page.locator(".jp-CodeCell").nth(number).screenshot(path=Path(folder, f"{name}-{theme.lower()}.png"))


@contextmanager
def notebook(folder, *cells):
    from playwright.sync_api import expect, sync_playwright

    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    document = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells], metadata=kernel)
    nbformat.write(document, folder / "fit.ipynb")
    expect.set_options(timeout=PATIENCE)
    with jupyterlab(folder) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        sharpness = 1.5 if os.environ.get("NBTRAIN_SCREENSHOTS") else 1
        page = browser.new_page(viewport={"width": 1320, "height": 2000}, device_scale_factor=sharpness)
        page.set_default_timeout(PATIENCE)
        page.goto(address)
        lab = Lab(page)
        lab.until("panel?.sessionContext?.session?.kernel?.status === 'idle'")
        yield lab, expect
        browser.close()


def changes(expect, picture):
    "See a picture, and then another in its place."
    expect(picture).to_be_visible()
    expect(picture).not_to_have_attribute("src", picture.get_attribute("src"))


@pytest.mark.timeout(900)
def test_a_fit_is_watched_paused_resumed_and_saved(tmp_path):
    cells = [SETUP, "trainer.fit(train, valid, epochs=100_000)", "trainer.resume()"]
    cells += ["trainer = Trainer(toy_model(), F.cross_entropy, callbacks=[Notes()], progress='html')"]
    cells[-1] += "\ntrainer.fit(train, valid, epochs=100_000)"
    with notebook(tmp_path, *cells) as (lab, expect):
        lab.run(0)
        fit = lab.run(1)
        changes(expect, fit.locator('img[alt="loss"]'))
        expect(fit).to_contain_text("interrupt the kernel")
        expect(fit).to_contain_text("samples/s")
        expect(fit).to_contain_text("Preflight")
        expect(fit.locator("tr.best")).to_have_count(1)
        expect(fit.locator("button")).to_have_count(0)

        # The kernel is busy, and the tabs switch all the same.
        fit.get_by_role("tab", name="acc").click()
        changes(expect, fit.locator('img[alt="acc"]'))
        expect(fit.locator('img[alt="acc"]')).to_be_visible()
        expect(fit.locator('img[alt="loss"]')).to_be_hidden()
        lab.shoot("live", 1)
        fit.get_by_role("tab", name="<i>notes</i>").click()
        expect(fit.locator("pre", has_text="<b>seen</b> $x$")).to_be_visible()
        expect(fit.locator(".tag")).to_have_text(re.compile("training|validating"))

        lab.page.locator('.jp-NotebookPanel-toolbar [data-command="notebook:interrupt-kernel"]').first.click()
        expect(fit.locator(".tag")).to_have_text("interrupted")
        expect(fit).to_contain_text("KeyboardInterrupt: fit-1 interrupted at step")
        expect(fit.locator(".jupyter-widgets")).to_have_count(0)
        lab.shoot("paused", 1)

        lab.until("panel.sessionContext.session.kernel.status === 'idle'")
        resumed = lab.run(2)
        expect(resumed).to_contain_text("Resuming from epoch")
        changes(expect, resumed.locator('img[alt="loss"]'))
        (tmp_path / "enough").touch()
        expect(resumed.locator(".tag")).to_have_text("stopped")
        lab.until("panel.sessionContext.session.kernel.status === 'idle'")
        expect(resumed.locator(".jp-OutputArea-child")).to_have_count(1)  # though it is the cell's last expression

        (tmp_path / "enough").unlink()
        plain = lab.run(3)
        changes(expect, plain.locator("img"))
        expect(plain.locator(".jupyter-widgets")).to_have_count(0)
        (tmp_path / "enough").touch()
        expect(plain.locator(".tag")).to_have_text("stopped")
        lab.until("panel.sessionContext.session.kernel.status === 'idle'")

        lab.page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")
        lab.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        lab.page.reload()
        for number in (1, 2, 3):
            expect(lab.output(number).locator("img")).to_be_visible()
            expect(lab.output(number).locator("img")).not_to_have_js_property("naturalWidth", 0)
            expect(lab.output(number)).to_contain_text("The model now holds the weights of step")
        expect(lab.output(2)).to_contain_text("stopped by Notes")
        expect(lab.output(2).locator("pre")).to_contain_text("<b>seen</b> $x$")
        lab.shoot("reopened", 2)

    assert "widget-view" not in (tmp_path / "fit.ipynb").read_text(encoding="utf8")
    command = [sys.executable, "-m", "nbconvert", "--to", "html", "--stdout", tmp_path / "fit.ipynb"]
    exported = subprocess.run(command, capture_output=True, check=True, encoding="utf8").stdout
    assert exported.count('alt="The curves of fit-1"') == 3
