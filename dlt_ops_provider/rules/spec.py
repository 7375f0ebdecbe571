"""What a rule is, and what it finds."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from dlt_ops_provider.project.problems import Problem

if TYPE_CHECKING:
    from dlt_ops_provider.rules.context import ValidationContext


class Place(NamedTuple):
    file: Path
    line: int | None = None


@dataclass(frozen=True)
class RuleFinding:
    """One error or warning. It points at a `place` in code or at a `key` of config.toml, where there is one."""

    source: str | None
    """None where it concerns the whole project, so that no exemption applies."""
    message: str
    fix: str
    _: KW_ONLY
    place: Place | None = None
    key: tuple[str, ...] = ()
    warning: bool = False
    rule: str = ""
    """Filled in by `validate`."""

    @classmethod
    def from_error(
        cls, source: str | None, error: object, fix: str, *, place: Place | None = None, key: tuple[str, ...] = ()
    ) -> Self:
        """Restate one of our errors, which read "what is wrong; what to do". `fix` serves where it says no more."""
        message, _, advice = str(error).partition("; ")
        return cls(source, message, advice or fix, place=place, key=key)

    @classmethod
    def from_problem(cls, source: str | None, problem: Problem) -> Self:
        """Restate a mistake in config.toml, naming its key from the source's own table."""
        inner = problem.path[3:] if problem.path[:3] == ("sources", source, "dlt_ops") else ()
        return cls.from_error(source, replace(problem, path=inner or problem.path), "correct it", key=problem.path)


RuleFunction = Callable[["ValidationContext"], Iterable[RuleFinding]]


@dataclass(frozen=True)
class RuleSpec:
    """A rule. A `dlt_ops.validators` entry point is a function without arguments that returns these."""

    id: str
    check: RuleFunction
    _: KW_ONLY
    default_on: bool = True
    needs_import: bool = False
    """Whether it reads `context.built`, and so misses a source that cannot be imported."""
    edits_code: bool = False
    """Whether its findings are fixed in a source's code, and so only warn where `uses` names someone else's."""
