"""Decides what a file that has been rewritten does to its earlier rows: it replaces them, or adds to them."""

import logging
from dataclasses import dataclass, field

from dlt.extract import DltResource

from dlt_ops_provider.dlt_bridge.resources import cursor_of, key_of
from dlt_ops_provider.errors import SourceError
from dlt_ops_provider.rows.pipe.read import BadLines
from dlt_ops_provider.sources.files.completeness import CutLine
from dlt_ops_provider.sources.files.formats.format import Format
from dlt_ops_provider.sources.files.memory import Unread
from dlt_ops_provider.store.state import FilesState
from dlt_ops_provider.tables.names import plain, plain_set
from dlt_ops_provider.tables.write_mode import WriteMode

log = logging.getLogger(__name__)


@dataclass
class Rewrites:
    resource: DltResource
    stated: str | None
    """The `rewritten` hint."""
    state: FilesState
    without_adapter: str | None
    """The destination, if it has no adapter."""
    replacing: list[str] = field(default_factory=list)
    """The names of the files that replace their rows in this run."""

    @property
    def adds(self) -> bool:
        """Whether a rewritten file adds all of its rows. With a cursor, that decides what is new."""
        is_default = self.state.rows_lack_file and not self.state.adopted_files
        return not cursor_of(self.resource) and (self.stated == "add" or (not self.stated and is_default))

    @property
    def replaces(self) -> bool:
        return not (self.adds or cursor_of(self.resource))

    def take(self, unread: Unread) -> None:
        """Note a rewritten file, or refuse it if it should replace rows that cannot be found."""
        name, path = self.resource.name, unread.file.path
        if self.adds and not (self.stated or key_of(self.resource)):
            log.warning("%s has changed, so all of its rows are appended again; see `rewritten` in the docs", path)
        if not self.replaces:
            return
        if cause := self._why_rows_are_unknown(unread):
            raise SourceError(
                f"{path} has been rewritten, and its earlier rows cannot be removed, as {cause}. To keep them and add "
                f'these, set rewritten = "add" under [sources.{name}.dlt_ops.resources.{name}]'
            )
        self.replacing.append(unread.name)

    def _why_rows_are_unknown(self, unread: Unread) -> str | None:
        if self.without_adapter:
            return f"{self.without_adapter} has no adapter"
        if 0 < unread.rank <= self.state.adopted_files and not key_of(self.resource):
            return "another pipeline loaded them, and did not record their file. A full refresh mends that"
        if unread.before and not unread.before.name:
            return "0.1.0 did not record them"
        return None

    def resume_after_cut(self, unread: Unread, form: Format, mode: WriteMode) -> CutLine | None:
        """Where a file cannot replace its rows, one whose last line has since been completed counts as grown.

        Returns that line, if a part of it has loaded and nothing will replace that.
        """
        file, before = unread.file, unread.before
        if self.replaces or not (before and before.ends_in_line and form.resumes):
            return None
        if not (line := file.lines_if_it_extends(before.size, before.digest, in_line=True)):
            return None
        cut = [batch for batch in form.read(file.start(before.size, line - 1)) if not isinstance(batch, BadLines)]
        has_cursor = bool(cursor_of(self.resource))
        merges_whole_file = mode.has_versions and not has_cursor
        if cut and not (merges_whole_file and plain(list(cut[0].rows[0])[-1]) not in plain_set(mode.key)):
            file.known_lines, unread.is_rewritten = line if has_cursor else line - 1, False
            return CutLine(file.path, line, has_cursor)
        if not (mode.has_versions or has_cursor):
            file.known_lines, unread.is_rewritten = line - 1, False
        return None
