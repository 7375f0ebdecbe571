"""What all file formats have in common, and the wrapper for a reader that is not ours."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dlt_ops_provider.checks.batch import Batch, Row, TableBatch, batches_of
from dlt_ops_provider.errors import SourceError
from dlt_ops_provider.rows.personal.exclusion import Exclusion
from dlt_ops_provider.sources.files.content import BUFFER, SourceFile
from dlt_ops_provider.sources.files.kinds import Kind
from dlt_ops_provider.sources.files.unpacking import Content, unpack
from dlt_ops_provider.store.row_json import Form
from dlt_ops_provider.tables.names import FIELD, plain

_READERS = {
    Kind.TEXT: "read_csv",
    Kind.JSON_LINES: "read_jsonl",
    Kind.JSON: "read_json",
    Kind.PARQUET: "read_parquet",
    Kind.WORKBOOK: "read_excel",
}


@dataclass
class Table:
    """What is known of the table that the rows will load into. Fields are matched by their plain names."""

    hinted: dict[str, Any] = field(default_factory=dict)
    stored: dict[str, Any] = field(default_factory=dict)
    checked: Collection[str] = ()
    named: Collection[str] = ()
    """The columns that the config speaks of."""
    sensitive: Collection[str] = ()
    excluded: Exclusion = field(default_factory=Exclusion)
    is_format_1: bool = False
    """Whether 0.1.0 has loaded it. A default never changes how such a table is written."""
    other_files: Sequence[Any] = ()
    """dlt's items for the files of the folder."""
    spellings: dict[str, str] = field(default_factory=dict)
    """For each header that this run has met, the spelling that it loads under."""

    def has(self, name: str) -> bool:
        return self.column(name) is not None or plain(name) in self.hinted

    def declared(self, name: str) -> str | None:
        return self.hinted.get(plain(name), {}).get("data_type")  # type: ignore[no-any-return]

    def loaded(self, name: str) -> str | None:
        return (self.column(name) or {}).get("data_type")

    def knows(self, name: str) -> bool:
        """Whether the table, the config or an earlier file has that name."""
        return self.has(name) or plain(name) in self.named or plain(name) in map(plain, self.spellings)

    @property
    def has_columns(self) -> bool:
        return bool(self.stored or self.spellings)

    def field(self, name: str, siblings: Collection[str]) -> str:
        """A header as earlier files spelt it, so that `Order ID` fills the column of `order_id`."""
        if name not in self.spellings:
            earlier = (each for each in self.spellings.values() if plain(each) == plain(name))
            self.spellings[name] = (self.column(name) or {}).get(FIELD, [next(earlier, name)])[0]
        known = self.spellings[name]
        is_rivalled = known != name and sum(plain(each) == plain(name) for each in siblings) > 1
        return name if is_rivalled else known

    def column(self, name: str) -> Any:
        own = (column for column in self.stored.values() if column.get(FIELD) == [name])
        return next(own, None) or self.stored.get(plain(name))


class Block(NamedTuple):
    """Rows whose cells are not typed yet, by column, with the number of the line on which each starts."""

    columns: Sequence[Any]
    numbers: Sequence[int]
    bad_lines: Sequence[Row] = ()


class Format:
    """Turns one source's files into batches."""

    form: Form = "arrow"
    resumes = False
    """Whether it can leave out the `known_lines` of a file."""
    kinds: Collection[Kind] = ()
    arguments: Collection[str] = ()
    """The arguments that it takes besides those in the signature of dlt's reader."""

    def __init__(self, options: dict[str, Any], table: Table) -> None:
        self.options, self.table = options, table

    def read(self, file: SourceFile, member_glob: str | None = None) -> Iterator[Batch]:
        for content in unpack(file, member_glob):
            if self.takes(content):
                yield from self.parse(content)
            elif content.stream.read(BUFFER).strip(b"\xef\xbb\xbf \t\r\n") or content.stream.peek():
                raise self.wrong_kind(content)

    @property
    def has_lines(self) -> bool:
        """Whether a file that is cut off still parses."""
        return all(kind.has_lines for kind in self.kinds)

    def takes(self, content: Content) -> bool:
        return content.kind in self.kinds

    def parse(self, content: Content) -> Iterator[Batch]:
        raise NotImplementedError

    def wrong_kind(self, content: Content) -> SourceError:
        advice = "No reader takes that"
        if reader := _READERS.get(content.kind):
            advice = f'To read it, set uses = "dlt.sources.filesystem:{reader}"'
        elif content.is_unpacked:
            advice = "No reader takes that inside another archive"
        return content.refusal(f"is {content.kind.value}. {advice}; to leave it out, narrow file_glob")

    def shown(self, line: str) -> str | None:
        """A bad line as the quarantine keeps it. None if columns are excluded, as their cells cannot be found in it."""
        return None if self.table.excluded else line.rstrip("\r\n")


class Other(Format):
    """A reader of dlt's kind: a function from files to items."""

    def __init__(self, function: Callable[..., Iterator[Any]], options: dict[str, Any], table: Table) -> None:
        super().__init__(options, table)
        self._function = function

    def read(self, file: SourceFile, member_glob: str | None = None) -> Iterator[Batch]:
        for item in self._function([file.item], **self.options):
            for batch in batches_of(item):
                self.form = "arrow" if isinstance(batch, TableBatch) else "page"
                yield batch
