"""Histories in which a copy drifts from its source in ways that no cursor sees. Each step must end with them equal."""

import sqlite3
from contextlib import closing

from dlt_ops_provider.testing.histories.explore import History

ROWS, COMPARE_ROWS = 12, 5
KEYS = {"id": ["id"], "code": ["code"], "both": ["code", "id"]}
CONFIG = """
schema_contract_evolve_reason = "it drifts"
{compare_rows}
resources.orders = {{ cursor = "at", {deletes} }}
[sources.shop.dlt_ops.assertions.orders]
min_rows_per_load = 0
"""


class DriftHistory(History):
    """The model is the source itself. A table of several ranges gets a run for each."""

    def begin(self):
        choice = self.random.choice
        self.key, self.deletes, self.has_ranges = (
            choice(list(KEYS.values())),
            choice(["remove", "mark"]),
            self.chance(0.5),
        )
        self.columns, self.clock, self.next_id = ["id", "code", "at", "v"], 10, 0
        self.log.append(f"key {self.key}, deletes {self.deletes}, ranges {self.has_ranges}")
        secrets = f'{self.shop.warehouse.secrets}\n[sources.shop]\ncredentials = "sqlite:///upstream.db"'
        self.shop.write(".dlt/secrets.toml", secrets)
        compare_rows = f"compare_rows = {COMPARE_ROWS}" if self.has_ranges else ""
        config = CONFIG.format(compare_rows=compare_rows, deletes=f'deletes = "{self.deletes}"')
        self.shop.uses("dlt.sources.sql_database:sql_database", config=config)
        self._upstream(f"create table orders (id int, code text, at int, v int, primary key ({', '.join(self.key)}))")
        for _ in range(ROWS):
            self._insert(self._now())
        self._upstream("create table backup as select * from orders")
        self._settle()

    def choices(self):
        return dict.fromkeys((self.miss_the_cursor, self.change_the_schema, self.damage_the_copy), 2) | {
            self.restore: 1
        }

    def miss_the_cursor(self):
        """A late commit, a silent update, a row dated ahead, and ordinary changes beside them."""
        self._insert(self.random.randint(1, self.clock))
        self._upstream(f"update orders set v = {self._now()} where id = {self._some_id()}")
        if self.chance(0.4):
            self._insert(self.clock + 50)
        self._upstream(f"update orders set v = 0, at = {self._now()} where id = {self._some_id()}")
        self._upstream(f"delete from orders where id = {self._some_id()}")
        self._settle()

    def change_the_schema(self):
        new, others = f"c{self._now()}", self.columns[4:]
        if others and self.chance(0.5):
            self._upstream(f"alter table orders rename {others[0]} to {new}")
            self.columns.remove(others[0])
        else:
            self._upstream(f"alter table orders add {new} int default {self.clock}")
        self.columns.append(new)
        self._settle()

    def damage_the_copy(self):
        statement = self.random.choice(
            [
                f"delete from orders where id = {self._some_id()}",
                f"update orders set v = -1 where id = {self._some_id()}",
                f"insert into orders select * from orders where id = {self._some_id()}",
                "delete from orders",
                "drop table orders",
            ]
        )
        self.log.append(f"in the copy: {statement}")
        self.shop.query(statement)
        self._settle()

    def restore(self):
        self._upstream("delete from orders")
        self._upstream("insert into orders (id, code, at, v) select * from backup")
        self._settle()

    def found(self):
        has_marks = "_dlt_deleted_at" in self.shop.warehouse.columns("orders")
        columns = ", ".join(f'"{name}"' for name in self.columns)
        return {
            "rows": self.select(
                columns, "orders", f"where {'_dlt_deleted_at is null' if has_marks else 'true'} order by id"
            )
        }

    def wanted(self):
        return {"rows": self._upstream(f"select {', '.join(self.columns)} from orders order by id", logs=False)}

    def _settle(self):
        rows = len(self.wanted()["rows"])
        for _ in range(rows // COMPARE_ROWS + 2 if self.has_ranges else 1):
            self.shop.run(resources=("orders",))
        self.compare(ignoring={"ledger"})

    def _now(self):
        self.clock += 1
        return self.clock

    def _some_id(self):
        return self.random.randrange(self.next_id)

    def _insert(self, at):
        code = f"{self.random.choice('aBé_')}{self.next_id}"
        self._upstream(f"insert into orders (id, code, at, v) values ({self.next_id}, '{code}', {at}, 1)")
        self.next_id += 1

    def _upstream(self, statement, logs=True):
        if logs:
            self.log.append(statement)
        with closing(sqlite3.connect(self.shop.root / "upstream.db")) as database, database:
            return database.execute(statement).fetchall()
