"""The dialogue that saves the profile."""

import os
from functools import partial
from itertools import count

from ebpfprof.cli.top.state import Prompt, State
from ebpfprof.errors import ProfilerError
from ebpfprof.output import write_whole
from ebpfprof.profile.formats import FORMATS
from ebpfprof.profile.model import Profile
from ebpfprof.report.encoding import encoded
from ebpfprof.top.history import Scope


def ask_where_to_save(state: State, scope: Scope) -> None:
    """What is saved is what there was at the key, however long the typing takes."""
    if profile := state.history.profile(scope):
        _ask(state, profile, _free_name())
    else:
        state.message = "There is nothing to save yet."


def _ask(state: State, profile: Profile, name: str) -> None:
    label = f"Save {profile.duration_ns / 1e9:,.1f} s as (Tab: format)"
    state.prompt = Prompt(
        label, name, on_enter=partial(_check, state, profile), on_tab=_next_format
    )


def _check(state: State, profile: Profile, name: str) -> None:
    path = os.path.expanduser(name.strip())
    if path and os.path.lexists(path):
        state.prompt = Prompt(
            f"Overwrite? (y/n) {path} exists",
            on_yes=partial(_save, state, profile, path),
            on_cancel=partial(_ask, state, profile, name),
        )
    elif path:
        _save(state, profile, path)


def _save(state: State, profile: Profile, path: str) -> None:
    try:
        write_whole(path, encoded(profile, path))
    except ProfilerError as error:
        state.message = str(error)
        _ask(state, profile, path)
    else:
        state.message = f"Wrote {path}."
        state.saved.append(path)


def _free_name() -> str:
    names = (f"profile{f'-{number}' * (number > 1)}.pb.gz" for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _next_format(name: str) -> str:
    endings = list(FORMATS)
    for ending, following in zip(endings, endings[1:] + endings[:1], strict=True):
        if name.endswith(ending):
            return name.removesuffix(ending) + following
    return name + endings[0]
