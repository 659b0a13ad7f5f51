"""Call a function of the benchmark in a real Jupyter kernel, whose messages a client takes off the wire."""

import ast
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.setting import ROOT, Setting


@contextmanager
def kernel(setting: Setting, listen: Callable[[dict[str, Any]], object] = bool) -> Iterator[Callable[..., Any]]:
    """A fresh kernel, as `call(function, *arguments)`. The function gets `setting` first, and returns plain data."""
    from jupyter_client.manager import start_new_kernel  # only these parts need Jupyter

    manager, client = start_new_kernel(kernel_name="python3", cwd=str(ROOT), extra_arguments=["--log-level=ERROR"])

    def hear(message: dict[str, Any]) -> None:
        _complain(message)
        listen(message)

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        code = (
            "import json\nfrom benchmarks.setting import Setting\n"
            f"from {function.__module__} import {function.__name__}\n"
            f"{setting!r}.apply(); answer = json.dumps({function.__name__}({setting!r}, *{arguments!r}))"
        )
        asked = {"answer": "answer"}
        reply = client.execute_interactive(code, user_expressions=asked, output_hook=hear)["content"]
        if reply["status"] != "ok":
            raise RuntimeError("\n".join(reply["traceback"]))
        return json.loads(ast.literal_eval(reply["user_expressions"]["answer"]["data"]["text/plain"]))

    try:
        yield call
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def _complain(message: dict[str, Any]) -> None:
    # A display that has failed costs nothing, and must not pass for a quick one.
    if "display failed" in message["content"].get("text", ""):
        raise RuntimeError(message["content"]["text"])
