"""Keeps secrets out of a task's logs. Airflow masks the task's own, but copies it as it is to the scheduler's."""

from collections.abc import Iterator
from contextlib import contextmanager

import structlog
from airflow.sdk.log import mask_secret
from structlog.typing import EventDict

from dlt_ops_provider.project import redaction
from dlt_ops_provider.project.output import redacting_output

_PARSED_BY_AIRFLOW = ("timestamp", "level")


@contextmanager
def redacting_logs() -> Iterator[None]:
    """Redact all that a task logs or prints."""
    redaction.share_with(mask_secret)
    # The loggers that exist already share this list. Its last processor renders the event.
    processors = structlog.get_config()["processors"]
    if _redact_event not in processors:
        processors.insert(-1, _redact_event)
    with redacting_output():
        yield


def _redact_event(logger: object, method: str, event: EventDict) -> EventDict:
    return {key: value if key in _PARSED_BY_AIRFLOW else redaction.redact_within(value) for key, value in event.items()}
