"""Starts the sandbox as a new interpreter, since the caller may have threads, or be a daemon as Airflow's tasks are."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dlt_ops_provider.errors import DltOpsError
from dlt_ops_provider.project.redaction import redact
from dlt_ops_provider.rules.sandbox.facts import Inspection, Request


@contextmanager
def open_sandbox() -> Iterator[Callable[[Request], Inspection]]:
    """A sandbox that takes one request. It starts at once, and imports dlt while the caller works out what to ask."""
    with tempfile.TemporaryDirectory(prefix="dlt-ops-validate-") as folder:
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path))),
            "RUNTIME__DLTHUB_TELEMETRY": "false",
            # Whatever dlt and our scratch folders write goes when this folder does.
            "DLT_DATA_DIR": folder,
            "XDG_STATE_HOME": folder,
        }
        command = [sys.executable, "-P", "-m", f"{__package__}.supervisor", folder]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=subprocess.DEVNULL, stderr=pipe, env=environment) as process:

            def inspect(request: Request) -> Inspection:
                _, complaint = process.communicate(request.model_dump_json().encode())
                if process.returncode:
                    reason = redact(complaint.decode(errors="replace").strip())
                    raise DltOpsError(f"the import sandbox ended with status {process.returncode}\n{reason}".strip())
                return Inspection.model_validate_json(Path(folder, "inspection.json").read_bytes())

            try:
                yield inspect
            finally:
                process.terminate()
