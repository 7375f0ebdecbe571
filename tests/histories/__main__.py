"""Runs generated histories against the model, and prints the steps of each that ends in a wrong table.

python -m tests.histories --destination postgres --histories 500 --seed 1
"""

import argparse
import json
import logging
import os
import sys
from collections import Counter
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.harness.servers import postgres_server
from tests.harness.warehouses import DuckDB, Postgres
from tests.histories.machine import History

_AT_ONCE = 20


def explore(warehouse_in, histories, first_seed, steps, tally):
    """Raises at the first wrong table, with its history as a note."""
    latest = []

    def machine():
        latest[:] = [History(warehouse_in, tally)]
        return latest[0]

    options = settings(
        max_examples=histories,
        stateful_step_count=steps,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
    )
    try:
        run_state_machine_as_test(seed(first_seed)(machine), settings=options)
    except (Exception, pytest.fail.Exception) as error:
        error.__notes__ = [f"seed {first_seed}", *map(str, latest[0].steps)]
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--destination", choices=["duckdb", "postgres"], default="duckdb")
    parser.add_argument("--histories", type=int, default=100)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    os.environ.update(RUNTIME__DLTHUB_TELEMETRY="false", NO_GCE_CHECK="true")
    logging.disable()
    tally, number = Counter(), options.seed * 100_000
    with ExitStack() as stack:
        url = stack.enter_context(postgres_server()) if options.destination == "postgres" else None
        while (left := options.histories - tally["histories"]) > 0:
            number += 1
            try:
                warehouse_in = (lambda folder: Postgres(url)) if url else (lambda folder: DuckDB(folder / "w.duckdb"))
                explore(warehouse_in, min(left, _AT_ONCE), number, options.steps, tally)
            except (Exception, pytest.fail.Exception) as error:
                tally["wrong"] += 1
                print(repr(error), *error.__notes__, "", sep="\n", flush=True)
            print(f"{tally['histories']} histories, {tally['wrong']} wrong", file=sys.stderr, flush=True)
    print(json.dumps({**vars(options), **dict(sorted(tally.items()))}, indent=2))
    sys.exit(bool(tally["wrong"]))


if __name__ == "__main__":
    main()
