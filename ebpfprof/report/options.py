"""The options that `report` and `query` share."""

from typing import NamedTuple

EXCEEDED_STATUS = 3  # of --fail-above
NO_LIMIT = 1 << 62
VIEWS = ("lines", "tree", "callers", "source", "by", "labels")


class ReportOptions(NamedTuple):
    view: str  # "top", or one of VIEWS
    view_argument: str  # the function of --callers and --source, or the label of --by
    focus: str | None
    ignore: str | None
    sample_type: str | None
    with_inlined: bool
    by_total: bool
    limit: int
    is_exact: bool
    is_inverted: bool
    max_depth: int
    min_share: float
    source_dirs: list[str]
    scale: str | None  # of the base: "total", "time" or "none"
    threshold: float | None

    @property
    def is_label_view(self) -> bool:
        return self.view in ("by", "labels")

    def filter_text(self) -> str:
        pairs = (("--focus", self.focus), ("--ignore", self.ignore))
        return " ".join(f"{option} {pattern}" for option, pattern in pairs if pattern)
