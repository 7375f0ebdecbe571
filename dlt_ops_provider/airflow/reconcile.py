"""Drift detection as a task, so that a DAG can schedule it."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.log import mask_secret

from dlt_ops_provider.errors import DestinationError
from dlt_ops_provider.project import Project, redaction


class DltReconcileOperator(BaseOperator):
    """Reports the drift of `source`, or of every source, to the alert sinks. Fails only if one cannot be read."""

    template_fields: Sequence[str] = ("source",)
    ui_color = "#c6d300"

    def __init__(
        self,
        *,
        root: str | os.PathLike[str],
        source: str | None = None,
        profile: str | None = None,
        include_removal: bool = False,
        dry_run: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"task_id": "reconcile", **kwargs})
        self.root = os.fspath(root)
        self.source = source
        self.profile = profile
        self.include_removal = include_removal
        self.skip_alerts = dry_run  # `dry_run` is a method of every operator

    def execute(self, context: Context) -> list[dict[str, Any]]:
        from dlt_ops_provider.airflow.host import AirflowHost
        from dlt_ops_provider.operations.reconcile import reconcile_all

        redaction.share_with(mask_secret)
        options = {"include_removal": self.include_removal, "dry_run": self.skip_alerts}
        drifts, errors = reconcile_all(
            Project.load(self.root, self.profile), self.source, AirflowHost(context), **options
        )
        self.log.info("\n".join(map(str, drifts)) or "No drift")
        if errors:
            raise DestinationError("\n".join(f"{source}: {error}" for source, error in errors.items()))
        return list(map(asdict, drifts))
