"""Expand the patterns of nbs/sidebar.yml, and find the pages that it leaves out."""

from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import Any


def listed(contents: list[Any]) -> Iterator[str]:
    """The pages that `contents` names."""
    for item in contents:
        if isinstance(item, str):
            yield item
        else:
            yield from [item["href"]] if "href" in item else []
            yield from listed(item.get("contents", []))


def expand(contents: list[Any], pages: Collection[str]) -> list[Any]:
    """Replace each `auto: PATTERN` by the pages that match it and have no other place."""
    left = sorted(set(pages) - set(listed(contents)))

    def walk(items: list[Any]) -> Iterator[Any]:
        for item in items:
            if isinstance(item, dict) and "auto" in item:
                yield from (page for page in left if PurePosixPath("/", page).match("/" + item["auto"]))
            elif isinstance(item, str) or "contents" not in item:
                yield item
            elif inside := list(walk(item["contents"])):
                yield {**item, "contents": inside}

    return list(walk(contents))


def faults(contents: list[Any], pages: Collection[str]) -> list[str]:
    """What is wrong with an expanded sidebar."""
    named = list(listed(contents))
    return [
        *(f"nbs/{page} has no place in nbs/sidebar.yml." for page in pages if page not in named),
        *(f"nbs/sidebar.yml names {page}, which does not exist." for page in named if page not in pages),
        *(f"nbs/sidebar.yml has {page} more than once." for page in pages if named.count(page) > 1),
    ]
