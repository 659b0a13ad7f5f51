"""Find the links, anchors, pictures and scripts of a built site that lead nowhere."""

from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.anchors: set[str] = {""}
        self.links: set[str] = set()
        self.feed(path.read_text(encoding="utf8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.anchors.update(value for key, value in attrs if key == "id" and value)
        self.links.update(value for key, value in attrs if key in ("href", "src") and value)


def broken(site: Path) -> list[str]:
    """A line for each fault. Links to other hosts are not followed."""
    site = site.resolve()
    pages = {path: Page(path) for path in sorted(site.rglob("*.html"))}
    faults = []
    for path, page in pages.items():
        for link in sorted(page.links):
            url = urlsplit(link)
            if url.scheme or url.netloc:
                continue
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            target = target / "index.html" if target.is_dir() else target
            if url.path.startswith("/") or not target.is_relative_to(site):
                faults.append(f"{path.relative_to(site)}: {link} leaves the site's folder")
            elif not target.exists():
                faults.append(f"{path.relative_to(site)}: {link} does not exist")
            elif target in pages and unquote(url.fragment) not in pages[target].anchors:
                faults.append(f"{path.relative_to(site)}: {link} has no such anchor")
    return faults
