"""Write README.md from nbs/index.ipynb."""

import re
from pathlib import Path

import nbformat
from nbconvert import MarkdownExporter

ROOT = Path(__file__).resolve().parent.parent


def readme() -> str:
    notebook = nbformat.read(ROOT / "nbs" / "index.ipynb", as_version=4)
    notebook.cells = [cell for cell in notebook.cells if not re.match(r"#\s*\|\s*hide\b", cell.source)]
    notebook.metadata.language_info = {"name": "python"}
    text, _ = MarkdownExporter(exclude_output=True).from_notebook_node(notebook)
    text = re.sub(r"\]\((?!\w+:|#)", "](nbs/", text).replace("](nbs/../", "](")  # its links start from nbs/
    text = text.replace('<img src="', '<img src="nbs/')
    text = re.sub(r"^# ?\|.*\n", "", text, flags=re.M)  # directives
    return (
        "<!-- Generated from nbs/index.ipynb by `make export`. -->\n\n" + re.sub(r"\n{3,}", "\n\n", text).strip() + "\n"
    )


if __name__ == "__main__":
    (ROOT / "README.md").write_text(readme(), encoding="utf8")
