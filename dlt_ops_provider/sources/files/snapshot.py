"""Under `replace` a folder is one delivery, whose files each take the place of a file of the last one."""

from collections.abc import Mapping, Sequence

from dlt_ops_provider.sources.files.memory import Unread
from dlt_ops_provider.sources.files.paths import in_natural_order
from dlt_ops_provider.store.files import FileRecord


def pair_with_earlier(files: Sequence[Unread], earlier: Mapping[str, FileRecord]) -> list[FileRecord]:
    """Give each file its `before`, and return the earlier files that none follows.

    Files pair by path, then by content, and then in the order of their names, which may have a date in them.
    """
    left = {path: earlier[path] for path in sorted(earlier, key=in_natural_order)}
    for each in files:
        each.before = left.pop(each.file.path, None)
    sizes, by_digest = {each.size for each in left.values()}, {each.digest: path for path, each in left.items()}
    for each in files:
        if not each.before and each.file.size in sizes:
            each.before = left.pop(by_digest.get(each.file.digest, ""), None)
    for each, path in zip([each for each in files if not each.before], list(left), strict=False):
        each.before = left.pop(path)
    return list(left.values())
