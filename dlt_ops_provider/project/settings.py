"""The keys of `[dlt_ops]` and of `[sources.<X>.dlt_ops]`. Each field's docstring is its line in the manual."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)

from dlt_ops_provider.project.problems import ConfigSection, refuse_unknown_keys
from dlt_ops_provider.project.values import (
    PRESETS,
    Duration,
    Moment,
    Name,
    PositiveDuration,
    Schedule,
    StorageUrl,
    Tag,
    Zone,
    as_list,
    one_of,
    parse_duration,
)

AXES = ("validators", "assertion", "destination", "secret_backend", "alert_sink")
EVERY = "*"
"""The resource name that stands for all resources."""


def _one_backend(reference: dict[str, str]) -> dict[str, str]:
    if len(reference) != 1:
        raise ValueError('should name one backend, as in { airflow_var = "SHOP_TOKEN" }')
    return reference


SecretReferences = dict[str, Annotated[dict[str, Name], AfterValidator(_one_backend)]]


REQUIREMENTS = (
    "owner", "description", "columns", "column_descriptions", "primary_key", "checks", "retries", "alert_sink"
)  # fmt: skip


class PolicySettings(ConfigSection):
    """`[[dlt_ops.policies]]`: what is asked of the sources that match any of `sources` or have any of `tags`."""

    name: Name | None = None
    sources: list[Name] = Field(default_factory=list)
    tags: list[Tag] = Field(default_factory=list)
    require: list[Annotated[str, one_of(REQUIREMENTS)]] = Field(default_factory=list)
    predicate: Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*[:.]\w+$")] | None = None

    @model_validator(mode="before")
    @classmethod
    def _asks_something(cls, table: Any) -> Any:
        refuse_unknown_keys(table, cls.model_fields)
        if isinstance(table, dict) and not (table.get("require") or table.get("predicate")):
            raise ValueError('asks for nothing; add require = ["owner"], or a predicate')
        return table


class ProjectSettings(ConfigSection):
    """The keys of `[dlt_ops]`."""

    default_destination: Name | None = None
    """The destination of each source that names none."""
    default_dataset: Name | None = None
    """The dataset of each source that names none."""
    handoff_url: StorageUrl | None = None
    """Storage that all workers share, through which one task hands a run to the next. Unset, it is a local folder."""
    handoff_retention: PositiveDuration = timedelta(days=7)
    """How long the files of a failed load are kept for a retry."""
    keep_rejected: PositiveDuration | None = None
    """`DltRetentionOperator` deletes rows that were last quarantined longer ago than this, open ones too."""
    keep_runs: PositiveDuration | None = None
    """`DltRetentionOperator` deletes older runs from the ledger."""
    lock_timeout: Duration = timedelta(minutes=10)
    """How long to wait for another load of the source, or for a busy DuckDB file."""
    import_timeout: PositiveDuration = timedelta(seconds=30)
    """How long `validate` lets a module take to import."""
    load_timestamp_column: Name | None = None
    """Adds a column of this name, with the run's start time, to every top-level table but an `scd2` one."""
    injected_columns: list[Name] = Field(default_factory=list)
    """Columns that something else adds, which `validate` and `reconcile` should accept."""
    sensitive_columns: list[Name] = Field(default_factory=list)
    """Columns whose values are masked in logs, alerts and pages."""
    staleness_days: PositiveInt = 7
    """A source that has not run for this many days is stale."""
    require_destination_adapter: bool = False
    """Refuses destinations that have no adapter."""
    alert_sinks: list[Name] = Field(default_factory=lambda: ["logging"])
    """Where alerts go."""
    alert_sink: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Each sink's options, by its name."""
    rules: dict[str, bool] = Field(default_factory=dict)
    """Switches validation rules on or off."""
    policies: list[PolicySettings] = Field(default_factory=list)
    """What sources must declare, such as an owner."""
    plugins: dict[Annotated[str, one_of(AXES)], dict[str, Name]] = Field(default_factory=dict)
    """Picks a distribution where two plugins have one name."""


def _lag(value: object) -> object:
    if isinstance(value, int | float) and value < 0:
        raise ValueError("should not be negative")
    return value if isinstance(value, int | float) else parse_duration(value)


class ResourceHints(ConfigSection):
    """`[sources.<X>.dlt_ops.resources.<name>]`: dlt's hints, for a resource whose code is not the user's own."""

    cursor: Name | None = None
    """The field for dlt's `incremental`."""
    initial_value: Any = None
    """Where the cursor starts."""
    lag: Annotated[float | timedelta, BeforeValidator(_lag)] | None = None
    """How far behind the cursor to read, for rows that commit late: a duration, or a number in the cursor's units."""
    primary_key: Annotated[list[Name], BeforeValidator(as_list)] | None = None
    """One column, or a list."""
    write_disposition: Annotated[str, one_of(("append", "merge", "replace"))] | None = None
    """`"append"`, `"merge"` or `"replace"`."""
    table_name: Name | None = None
    """The table to load, if it is not named after the resource."""
    table_format: Annotated[str, one_of(("delta", "iceberg"))] | None = None
    """On a lake, `"delta"` or `"iceberg"`."""
    file_format: Annotated[str, one_of(("parquet", "jsonl", "csv"))] | None = None
    """`"parquet"`, `"jsonl"` or `"csv"`."""
    exclude_columns: list[Name] = Field(default_factory=list)
    """Fields that are never stored."""
    ignore_in_response: list[Name] = Field(default_factory=list)
    """For an API: fields, such as `total` or `errors`, that do not mean what their names suggest."""
    hash_columns: list[Name] = Field(default_factory=list)
    """Fields that are stored as digests under the secret `hash_key`."""
    allow_columns: list[Name] = Field(default_factory=list)
    """New fields that you confirm are not a hashed or excluded one under another name."""
    deletes: Annotated[str, one_of(("mark", "remove"))] | None = None
    """For a database: `"mark"` or `"remove"` the rows that it has deleted."""
    where: Name | None = None
    """For a database: a condition, in its SQL, on the rows to copy."""
    rewritten: Annotated[str, one_of(("replace", "add"))] | None = None
    """For files: whether a rewritten file should `"replace"` its earlier rows, as by default, or `"add"` to them."""
    confirmed_rows: dict[str, Annotated[int, Field(ge=0)] | Literal["any"]] = Field(default_factory=dict)
    """For files: the row counts of files that only look cut off, as in `{ "stock.csv" = 2, "eu/*" = "any" }`."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        refuse_unknown_keys(table, cls.model_fields)
        return table


def _tenants(names: list[str]) -> list[str]:
    for name in names:
        if not re.fullmatch(r"[a-z0-9]+(_[a-z0-9]+)*", name):
            raise ValueError(f"{name!r} becomes part of a source's name; use lower-case letters, digits and '_'")
    if not names or len(set(names)) < len(names):
        raise ValueError("should list one or more tenants, each once")
    return names


def _requirement(text: str) -> str:
    """No message quotes the text, as it may have a password."""
    if re.search(r"https?://(?!([\w.-]+:)?\$\{\w+\}(:\$\{\w+\})?@)[^/\s]*@", text):
        raise ValueError("has credentials in its URL; name an environment variable in their place, as in ${TOKEN}@")
    try:
        return str(Requirement(text))
    except InvalidRequirement:
        raise ValueError('should name one package, as in "stripe==11.4.1" or "sdk @ file:///opt/sdk.whl"') from None


class SourceSettings(ConfigSection):
    """`[sources.<X>.dlt_ops]`"""

    for_each: Annotated[list[str], AfterValidator(_tenants)] | None = None
    """Makes a source for each of these tenants."""
    schedule: Schedule | None = None
    """Required: `@hourly`, `@2hourly`, `@daily`, `@weekly` (Monday), `@monthly`, `@manual` or five-field cron."""
    timezone: Zone = "UTC"
    """The zone of the schedule, and of dates without a time."""
    start_date: Moment | None = None
    """Airflow runs nothing before this, backfills included."""
    end_date: Moment | None = None
    """Airflow schedules and backfills nothing after this; a run that you trigger still works."""
    owner: Name | None = None
    """The DAG's owner."""
    description: str | None = None
    """The DAG's description."""
    tags: list[Tag] = Field(default_factory=list)
    """The DAG's tags."""
    retries: NonNegativeInt | None = None
    """Retries of each task. Unset, it is 2, unless `default_args` or Airflow's config say otherwise."""
    retry_delay: Duration | None = None
    """The pause before a retry."""
    timeout: PositiveDuration | None = None
    """How long each task may take."""
    pool: Name | None = None
    """Each task's pool."""
    queue: Name | None = None
    """Each task's queue."""
    executor_config: dict[str, Any] | None = None
    """Passed to each task."""

    destination: Name | None = None
    """A dlt destination, or a named one from `[destination.<name>]`."""
    dataset: Name | None = None
    """The dataset to load into."""
    destination_conn: Name | None = None
    """The Airflow Connection with the destination's credentials."""
    shared_tables: list[Name] = Field(default_factory=list)
    """Tables that this source may load although they have another pipeline's rows."""
    airflow_var: Name | None = None
    """An Airflow Variable that fills one secret argument of the source."""
    airflow_var_key: Name = "api_secret_key"
    """The name of that argument."""
    secrets: SecretReferences = Field(default_factory=dict)
    """By argument, where each secret comes from: `{ airflow_var = "…" }` or `{ airflow_conn = "…" }`."""

    uses: Name | None = None
    """A dlt source that is installed, or in the project's root, as `"package:function"`."""
    contract: Name | None = None
    """The path of an ODCS contract."""
    resources: dict[str, ResourceHints] = Field(default_factory=dict)
    """Hints, by resource."""
    exclude_tables: list[Name] = Field(default_factory=list)
    """For a database: tables to leave out, as in `["tmp_*"]`."""
    compare_rows: NonNegativeInt | None = None
    """For a database: how many rows of each table a run compares with the copy. Unset, it is 100,000; 0 is none."""
    capture: Annotated[str, one_of(("log",))] | None = None
    """For Postgres: `"log"` reads changes from the write-ahead log."""
    publication: Name | None = None
    """With `capture`: a publication that an administrator keeps. Unset, the source keeps its own."""
    retained_log_limit: ByteSize = ByteSize(10 * 1000**3)
    """With `capture`: a slot that retains more log than this raises an alert."""
    cursor_units: dict[str, Annotated[str, one_of(("seconds", "milliseconds"))]] = Field(default_factory=dict)
    """By resource, `"seconds"` or `"milliseconds"` since 1970, so that a numeric cursor can be backfilled."""
    injected_columns: list[Name] = Field(default_factory=list)
    """Added to the project's list."""
    sensitive_columns: list[Name] = Field(default_factory=list)
    """Added to the project's list."""
    renamed: dict[str, str] = Field(default_factory=dict)
    """Today's names for those that rows were erased by, as in `{ "users.id" = "user_id" }`."""
    schema_contract_evolve_reason: Name | None = None
    """Any reason given here lets tables gain and widen columns without asking."""
    isolate_resources: bool = False
    """Lets the other resources land when one fails."""
    extract_tasks: Annotated[int, Field(ge=1, le=1024)] = 1
    """How many tasks share the extract."""
    requirements: list[Annotated[str, AfterValidator(_requirement)]] = Field(default_factory=list)
    """Packages for the source's [own environment](environments.md), which uv builds."""
    python: Name | None = None
    """The `bin/python` of an environment that exists, in which the source runs."""
    rule_exemptions: dict[str, Name] = Field(default_factory=dict)
    """By validation rule, why this source is exempt from it."""
    assertions: dict[str, Any] = Field(default_factory=dict)
    """Checks, by resource. The keys depend on the installed plugins."""

    @field_validator("python")
    @classmethod
    def _one_environment(cls, python: str | None, info: ValidationInfo) -> str | None:
        if info.data.get("requirements"):
            raise ValueError("names an environment that exists, and requirements would build one; keep one of them")
        return python

    def columns_of(self, resource: str, key: Literal["exclude_columns", "hash_columns", "allow_columns"]) -> list[str]:
        """A resource's own, and those of `"*"`."""
        entries = (self.resources[name] for name in (EVERY, resource) if name in self.resources)
        return [column for entry in entries for column in getattr(entry, key)]

    @property
    def cron(self) -> str | None:
        """The schedule as cron, or None for a source that only runs when asked."""
        return PRESETS.get(self.schedule, self.schedule) if self.schedule else None
