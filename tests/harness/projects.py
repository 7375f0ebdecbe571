"""Projects on disk, written as a user would write them."""

import json
import pickle
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

from click.testing import CliRunner

from dlt_ops_provider.cli import main
from dlt_ops_provider.project import Project
from dlt_ops_provider.sources.context import SourceContext
from dlt_ops_provider.stages.record import Run
from dlt_ops_provider.stages.runner import run_stages

PRELUDE = '''\
import pickle
from datetime import UTC, date, datetime
from pathlib import Path

import dlt
import pydantic


def fed():
    """The items that the test has put out for this source. An exception among them is raised."""
    for item in pickle.loads(Path(__file__).with_suffix(".items").read_bytes()):
        if isinstance(item, BaseException):
            raise item
        yield item

'''
SOURCE = """
@dlt.resource(name="orders", {hints})
def orders({arguments}):
    yield from fed()


@dlt.source(name="{name}")
def {name}_source():
    return orders
"""
ORDER_MODEL = """
class Order(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    id: int
    amount: float | None = None
"""


def cli(*arguments):
    """Run `dlt-ops` in this process."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


class Workshop:
    """A project that loads into `warehouse`. Its usual source is `shop`, with one resource, `orders`."""

    def __init__(self, root, warehouse):
        self.root, self.warehouse, self.query = Path(root), warehouse, warehouse.query
        self._settings, self._extra, self._sections = "", "", {}
        self.write(".dlt/secrets.toml", warehouse.secrets)
        self._save()

    def write(self, path, text):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(dedent(text), encoding="utf-8")
        return file

    def settings(self, toml="", extra=""):
        """Set the keys of [dlt_ops], and any other tables."""
        self._settings, self._extra = dedent(toml), dedent(extra)
        self._save()

    def source(self, hints="", *, name="shop", arguments="", before="", code=None, **config):
        """Write a source: `orders` with these hints and arguments, or `code` in its place."""
        body = dedent(code) if code else SOURCE.format(name=name, hints=hints, arguments=arguments)
        self.write(f"sales/source/{name}.py", PRELUDE + dedent(before) + body)
        self.feed(name=name)
        self.configure(name=name, **config)

    def configure(self, checks="", *, name="shop", config="", schedule="@daily"):
        """Set a source's keys, and the assertions on its `orders`."""
        section = f'[sources.{name}.dlt_ops]\nschedule = "{schedule}"\n{dedent(config)}\n'
        if checks:
            section += f"[sources.{name}.dlt_ops.assertions.orders]\n{dedent(checks)}\n"
        self._sections[name] = section
        self._save()

    def feed(self, *items, name="shop"):
        """Say what the source yields from now on."""
        (self.root / f"sales/source/{name}.items").write_bytes(pickle.dumps(items))

    def job(self, name="shop"):
        return SourceContext(Project.load(self.root), name)

    def run(self, *items, name="shop", **record):
        """Feed `items`, if any, and run every stage."""
        if items:
            self.feed(*items, name=name)
        return run_stages(self.job(name), Run(source=name, **record))

    def advance(self, *stages, run=None, name="shop"):
        """Run only these stages, each with a job of its own, as tasks do."""
        run = run or Run(source=name, trigger="airflow", dag_id=f"dlt_{name}", dag_run_id="manual")
        for stage in stages:
            run = stage(self.job(run.source), Run.model_validate_json(run.model_dump_json()))
        return run

    def cli(self, *arguments):
        return cli("--root", self.root, *arguments)

    def spawn(self, *arguments, **options):
        """Start `dlt-ops` as a process of its own."""
        command = [Path(sys.executable).with_name("dlt-ops"), "--root", self.root, *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)

    def column(self, name="id", table="orders"):
        """A column's values in order; none where the table does not exist."""
        if table not in self.warehouse.tables():
            return []
        return [value for (value,) in self.query(f"select {name} from {table} order by 1")]

    def runs(self, columns="status"):
        rows = self.query(f"select {columns} from _dlt_ops_runs order by started_at")
        return rows if "," in columns else [value for (value,) in rows]

    def rejected(self):
        """The quarantined rows, each with its violation."""
        rows = self.query("select row_json, violation from _dlt_rejected order by rejected_at, row_json")
        return [(json.loads(row), violation) for row, violation in rows]

    def checks(self, run=None):
        """Outcome and failed rows by check, of `run` or else the latest run."""
        run_id = run.run_id if run else self.runs("run_id")[-1]
        rows = self.query(f"select check_name, outcome, rows_failed from _dlt_ops_checks where run_id = '{run_id}'")
        return {name: (outcome, failed) for name, outcome, failed in rows}

    def _save(self):
        warehouse = self.warehouse
        head = f'[dlt_ops]\ndefault_destination = "{warehouse.destination}"\ndefault_dataset = "{warehouse.dataset}"\n'
        parts = [head + self._settings, self._extra, warehouse.config, *self._sections.values()]
        self.write(".dlt/config.toml", "\n".join(parts))
