"""`airflow dlt-ops validate`. Every `airflow` command imports this file, so the work is imported when it runs."""

from argparse import Namespace
from pathlib import Path

from airflow.cli.cli_config import ActionCommand, Arg, GroupCommand


def commands() -> list[GroupCommand]:
    """The commands that the provider adds to Airflow's CLI."""
    arguments = (
        Arg(("--root",), action="append", help="A project's folder. By default, every project in the dags folder"),
        Arg(("--strict",), action="store_true", help="Fail on warnings too"),
        Arg(("--json",), action="store_true", help="Print JSON"),
    )
    check = ActionCommand("validate", "Check dlt-ops projects against the rules", _validate, arguments)
    return [GroupCommand("dlt-ops", "Work with dlt-ops projects", [check])]


def _validate(arguments: Namespace) -> None:
    """Exit 1 if any project has an error, or if there is no project to check."""
    from airflow.configuration import conf

    from dlt_ops_provider.cli.terminal import print_json
    from dlt_ops_provider.cli.validate import print_report
    from dlt_ops_provider.errors import DltOpsError
    from dlt_ops_provider.project import Project
    from dlt_ops_provider.project.discovery import projects_under
    from dlt_ops_provider.rules.engine import Report, validate
    from dlt_ops_provider.rules.spec import RuleFinding

    folder = Path(conf.get_mandatory_value("core", "dags_folder")).expanduser()
    roots = arguments.root or projects_under(folder)
    if not roots:
        raise SystemExit(f"No dlt-ops project is in {folder}; name one with --root")
    reports = []
    for root in roots:
        try:
            report = validate(Project.load(root), strict=arguments.strict, use_connections=True)
        except DltOpsError as error:
            report = Report(Path(root), [], [RuleFinding(None, str(error), "correct the project", rule="config")])
        reports.append(report)
        if not arguments.json:
            print_report(report, f"Validating sources in {report.root}")
    if arguments.json:
        print_json([report.as_json() for report in reports])
    if any(report.errors for report in reports):
        raise SystemExit(1)
