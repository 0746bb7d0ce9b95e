"""Writes the interactive flame graph: one page that holds its viewer and its data."""

import hashlib
import json
from base64 import b64encode
from collections.abc import Iterator
from html import escape
from pathlib import Path
from string import Template

from ebpfprof.profile.flamegraph.page_data import page_data
from ebpfprof.profile.model import Profile

_VIEWER = Path(__file__).with_name("viewer")
# They become one script, in this order.
_SCRIPTS = (
    "dom profile figures tree search paint graph details table choices viewer controls keys main"
)
_STYLES = "theme layout table panels"


def encode(profile: Profile) -> Iterator[bytes]:
    script, style = _joined(_SCRIPTS, "js"), _joined(_STYLES, "css")
    data = page_data(profile)
    page = Template((_VIEWER / "page.html").read_text("utf-8")).substitute(
        title=escape(data["title"]),
        # Without a "<", nothing in a name can end the element that holds the data.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=_hash(script),
        style=style,
        style_hash=_hash(style),
    )
    yield page.encode()


def _joined(names: str, ending: str) -> str:
    return "\n".join((_VIEWER / f"{name}.{ending}").read_text("utf-8") for name in names.split())


def _hash(text: str) -> str:
    """By which the page's policy allows this text, and no other."""
    return "sha256-" + b64encode(hashlib.sha256(text.encode()).digest()).decode()
