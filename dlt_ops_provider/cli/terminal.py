"""What all commands share: finding the project, printing, and ending with the right exit code."""

import json
import logging
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import wraps
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import click

from dlt_ops_provider.environment import EnvironmentBuildError, run_in_child
from dlt_ops_provider.errors import DltOpsError, SourceError
from dlt_ops_provider.process.garbage import importing
from dlt_ops_provider.project import Project
from dlt_ops_provider.project.host import Host
from dlt_ops_provider.project.output import redacting_output, redacting_prints, unredacted
from dlt_ops_provider.project.redaction import escape_controls, redact
from dlt_ops_provider.project.values import parse_duration

if TYPE_CHECKING:
    from rich.status import Status

    from dlt_ops_provider.sources.context import SourceContext

log = logging.getLogger(__name__)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dataset_option = click.option("-d", "--dataset", help="Use this dataset instead of the configured one.")
resources_option = click.option("-r", "--resource", "resources", multiple=True, help="Only this one; may be repeated.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
_source = click.option("-s", "--source", "name", required=True, help="The source's name.")


_COMMAND_LINE, _PROJECT = "dlt_ops.command_line", "dlt_ops.project"

Command = Callable[..., None]


def source_option(command: Command) -> Command:
    """`-s SOURCE`. The command runs in that source's environment."""

    @wraps(command)
    def run_command(name: str, **options: Any) -> None:
        repeat_in_child(name)
        command(name=name, **options)

    return _source(run_command)


def stored_source_option(command: Command) -> Command:
    """`-s SOURCE`, for a command that runs none of the source's code, and so works when its environment is broken.

    The environment is tried first, as it may be the only one with the destination's driver.
    """

    @wraps(command)
    def run_command(name: str, **options: Any) -> None:
        try:
            repeat_in_child(name)
        except EnvironmentBuildError as error:
            log.warning("Going on without the source's environment, as %s", error)
        command(name=name, **options)

    return _source(run_command)


def repeat_in_child(name: str) -> None:
    """If a source's code belongs in another environment, give it the whole command line and the terminal, and exit."""
    context, project = click.get_current_context(), open_project()
    if not (source := project.source(name)).needs_child:
        return
    stdout, stderr = unredacted(sys.stdout), unredacted(sys.stderr)  # the child redacts for itself
    try:
        status = run_in_child(project, source, _exit_status, context.meta[_COMMAND_LINE], stdout=stdout, stderr=stderr)
    except KeyboardInterrupt:
        status = 1  # the child has said that it was aborted
    context.exit(status)


def _exit_status(arguments: list[str]) -> Any:
    try:
        resolve_name(f"{__package__}:main")(arguments, prog_name="dlt-ops")
    except SystemExit as end:
        return end.code


def duration(context: click.Context, parameter: click.Parameter, value: str) -> timedelta:
    """Read an option such as `7d`. A bare number is refused, as its unit would be a guess."""
    with suppress(ValueError):
        if not value.strip().replace(".", "").isdecimal():
            if (length := parse_duration(value)) > timedelta(days=365_000):
                raise click.BadParameter(f"{value!r} is more than a thousand years")
            return length
    raise click.BadParameter(f"{value!r} is not a duration; write it as 30m, 12h or 7d")


def confirm(question: str, *, approved: bool) -> None:
    """Ask before removing anything. No answer, as in a script, is a no."""
    if not approved:
        click.confirm(question, abort=True, err=True)


class Application(click.Group):
    """Redacts all output, and ends an expected failure with its message and exit code 1."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        sys.excepthook = lambda kind, error, trace: sys.stderr.write(redact("".join(traceback.format_exception(error))))
        with redacting_output():
            return super().main(*args, **kwargs)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_COMMAND_LINE] = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DltOpsError as error:
            if isinstance(error, SourceError) and error.trace:
                click.echo(f"Traceback of the project's code:\n{error.trace}", err=True, nl=False)
            print_styled(f"✗ {type(error).__name__}: {error}", fg="red", err=True)
            ctx.exit(1)


def open_source(name: str, host: Host | None = None) -> "SourceContext":
    with importing():
        from dlt_ops_provider.sources.context import SourceContext

    return SourceContext(open_project(), name, host or Host())


def open_project() -> Project:
    """The project that `--root` names, or the nearest one."""
    context = click.get_current_context()
    if _PROJECT not in context.meta:
        root, profile = (context.find_root().params[option] for option in ("root", "profile"))
        context.meta[_PROJECT] = Project.load(root, profile) if root else Project.find(Path.cwd(), profile)
    project: Project = context.meta[_PROJECT]
    return project


def print_styled(text: str, *, fg: str | None = None, bold: bool | None = None, err: bool = False) -> None:
    """Print a line in colour, which `click.secho` would lose in a redacted stream."""
    click.secho(redact(text), unredacted(sys.stderr if err else sys.stdout), fg=fg, bold=bold)


def print_document(text: str) -> None:
    """Print JSON, TOML or YAML for a program to read. A mask would break it, so its values are masked beforehand."""
    click.echo(
        escape_controls(text, json.dumps).encode(errors="backslashreplace").decode(), unredacted(sys.stdout), nl=False
    )


def print_json(value: object) -> None:
    print_document(json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object] | str]) -> None:
    """Print aligned columns. A string in place of a row is a note under the row before it."""
    lines = [row if isinstance(row, str) else [_cell(value) for value in row] for row in (headers, *rows)]
    cells = [line for line in lines if not isinstance(line, str)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in lines:
        text = line if isinstance(line, str) else "  ".join(map(str.ljust, line, widths)).rstrip()
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)  # so that it stays one line
        print_styled(f"  {text}", bold=line is lines[0])


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:,}" if type(value) is int else str(value)


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, so that a progress line can make room for the message.
        print(self.format(record), file=sys.stderr)


@contextmanager
def show_logs(verbose: bool) -> Iterator[None]:
    """Print warnings, or with `verbose` every step."""
    handler = _Stderr()
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    handler.setLevel(logging.INFO if verbose else logging.WARNING)  # Airflow, once imported, lets drivers say more
    logging.getLogger("dlt_ops_provider").setLevel(handler.level)
    # The command prints the same things itself.
    handler.addFilter(lambda record: verbose or record.name != "dlt_ops_provider.alerts")
    logging.getLogger().addHandler(handler)

    def without_tracebacks(record: logging.LogRecord) -> bool:
        return verbose or not (record.exc_info or record.exc_text or "Traceback (most" in record.getMessage())

    logging.getLogger("dlt").addFilter(without_tracebacks)  # our own error names the cause
    try:
        yield
    finally:
        logging.getLogger("dlt").removeFilter(without_tracebacks)
        logging.getLogger().removeHandler(handler)


class Terminal(Host):
    """Shows a spinner with the current step, where stderr is a terminal."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._quiet = quiet
        self._status: Status | None = None

    @contextmanager
    def working(self) -> Iterator[None]:
        from rich.console import Console

        with Console(file=unredacted(sys.stderr)).status("starting") as self._status, redacting_prints():
            yield

    def progress(self, message: str) -> None:
        from rich.text import Text

        if self._status:
            self._status.update(Text(redact(message)))

    def run_shares(self, read: Callable[[Host, int], None], shares: int) -> None:
        from dlt_ops_provider.cli.processes import progress_bar, run_in_processes

        bar = progress_bar()
        if self._status:
            self._status.update(bar)
        run_in_processes(read, shares, bar)

    def report(self, lines: list[str]) -> None:
        if not self._quiet:
            print("\n".join(f"  {line}" for line in lines), flush=True)
