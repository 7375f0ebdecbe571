"""Shows that the model tests can fail: plants one fault at a time in a copy of the package, and runs them.

python -m tests.histories.planted            # all of the faults
python -m tests.histories.planted 2 7        # some
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
CODE = "tests/destinations/test_adapters.py::TestDuckDB::test_the_tables_follow_the_model"
SOURCES = "tests/histories/test_sources.py"


class Fault(NamedTuple):
    effect: str
    file: str
    right: str
    wrong: str
    tests: tuple[str, ...] = (CODE, SOURCES)
    """The likelier one first."""


FAULTS = [
    Fault(
        "the older of two versions wins",
        "rows/identity.py",
        "return bool(self.value > other.value) == highest_wins",
        "return bool(self.value < other.value) == highest_wins",
    ),
    Fault(
        "no row of the table counts as newer",
        "destinations/apply/skipping.py",
        "        return conditions\n",
        "        return []\n",
    ),
    Fault(
        "a merge leaves the children of the rows that it replaces",
        "destinations/apply/merge.py",
        "in reversed(table.with_children(condition, staged=False)):",
        "in table.with_children(condition, staged=False):",
    ),
    Fault(
        "a replace with a rejected row empties its table",
        "destinations/apply/merge.py",
        "return not (table.mode.key and any(load.incomplete for load in loads))",
        "return True",
    ),
    Fault(
        "a row that the table has lands again",
        "destinations/apply/equal_rows.py",
        'derived("nth", "x") <= derived("found", "m")',
        'derived("nth", "x") < derived("found", "m")',
    ),
    Fault(
        "any version that lands supersedes a quarantined one",
        "rows/quarantine/superseding.py",
        "if winner.is_newer(version, highest_wins=part.identity.highest_wins):",
        "if winner != version:",
    ),
    Fault(
        "a row that is rejected again does not open again",
        "rows/quarantine/commit.py",
        '"times_rejected", "row_key", "_dlt_id")',
        '"times_rejected", "row_key", "_dlt_id", "state", "replayed_at")',
    ),
    Fault(
        "a replay lands although a window has overtaken it",
        "stages/load.py",
        "if run.is_replay and len(covered) != self._manifest.covered_loads:",
        "if False:",
    ),
    Fault(
        "a renamed file is a new one",
        "sources/files/memory.py",
        "if record.path not in in_place and record.size:",
        "if False:",
        (SOURCES, CODE),
    ),
    Fault(
        "a key that is gone upstream stays open in quarantine",
        "sources/database/compare/deletes.py",
        "    if len(left):",
        "    if False:",
        (SOURCES, CODE),
    ),
]


def found_by(fault):
    """The first test that fails with its history, or None."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("dlt_ops_provider", "tests", "dags_examples"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        file = Path(folder, "dlt_ops_provider", fault.file)
        code = file.read_text()
        if code.count(fault.right) != 1:
            sys.exit(f"{fault.file} no longer has the line {fault.right!r} just once; plant the fault elsewhere")
        file.write_text(code.replace(fault.right, fault.wrong))
        command = [sys.executable, "-m", "pytest", "--exitfirst", "--quiet", "--tb=short", *fault.tests]
        environment = os.environ | {"PYTHONPATH": folder}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode == 0:
        return None
    test, history = re.search(r"^FAILED (\S+)", done.stdout, re.M), re.search(r"\w+History, seed \d+", done.stdout)
    if not (test and history):
        sys.exit(f"the tests did not get as far as a history:\n{done.stdout}{done.stderr}")
    return f"{test[1]} ({history[0]})"


def main():
    missed = 0
    for number in map(int, sys.argv[1:] or range(1, len(FAULTS) + 1)):
        fault = FAULTS[number - 1]
        test = found_by(fault)
        missed += not test
        print(f"{number:2}. {fault.file}: {fault.effect}\n    {test or 'NOT FOUND'}", flush=True)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
