"""What a file's path says: whether it is a delivery at all, its place among others, and its partition."""

import re
from os.path import relpath
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from dlt.common.storages import FilesystemConfiguration

_TEMPORARY = re.compile(
    r"(^|/)(\.[^/.]|~\$|(_temporary|__MACOSX)/|_(SUCCESS|metadata|common_metadata|(started|committed)_\w+)$)"
    r"|\.(part|partial|filepart|crdownload|tmp|_COPYING_)$"
)
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst|zip)$")
_ENDING = re.compile(r"(\.[A-Za-z0-9]+)+\*?$")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_temporary(path: str) -> bool:
    """Whether it is an upload under way, or what a program keeps beside its files, such as a lock or a checksum."""
    return bool(_TEMPORARY.search(path))


def with_any_case_of_ending(glob: str) -> str:
    """Let `*.csv` match `MAY.CSV` too. The rest of a name keeps its case, as does a name with no wildcard."""

    def any_case(ending: re.Match[str]) -> str:
        return "".join(f"[{each.lower()}{each.upper()}]" if each.isalpha() else each for each in ending[0])

    return _ENDING.sub(any_case, glob) if re.search(r"[*?[][^/]*$", glob) else glob


def in_natural_order(path: str) -> list[Any]:
    """`part-9` before `part-10`, and `orders.csv` before `orders (1).csv`."""
    stem, _, ending = _COMPRESSED.sub("", path).rpartition(".")
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", stem or ending))]


def partition_of(path: str) -> dict[str, str | None]:
    """The values that folders such as `day=2026-01-01` give, as Hive and Spark write them."""
    found = (re.fullmatch(r"([^=]+)=(.*)", folder) for folder in path.split("/")[:-1])
    return {unquote(each[1]): None if each[2] in ("", _NULL) else unquote(each[2]) for each in found if each}


def folder_of(bucket_url: str, project_root: Path) -> str:
    """A folder's name without any secret, and alike in every checkout of the project."""
    url = urlsplit(bucket_url)
    if url.scheme != "file":
        return f"{url.scheme}://{url.hostname}{url.path}".rstrip("/")
    folder = Path(FilesystemConfiguration.make_local_path(bucket_url))
    return relpath(folder, project_root) if folder.is_relative_to(project_root) else str(folder)
