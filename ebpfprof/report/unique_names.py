"""Gives functions that share a name the shortest suffix that distinguishes them.

    parse(int)    run (jobs.py)    <lambda> (jobs.py:12)    read (kernel)

A suffix depends on what else was sampled, so pprof files and stores keep the plain names.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator

from ebpfprof.profile.conventions import is_difference, is_of_base
from ebpfprof.profile.formats import encoder_for, format_of
from ebpfprof.profile.model import KERNEL_PATH, Function, Line, Location, Mapping, Profile
from ebpfprof.profile.stacks import functions_of, locations_in, locations_of, with_locations
from ebpfprof.report.identity import FunctionEntry, FunctionIdentity, identities, source_name, tail
from ebpfprof.symbolize.demangle import parameters_of

_STRING = re.compile(r"basic_string<char, std::(__1::)?char_traits<char>, [\w:]+<char> ?>")
_QUALIFIERS = re.compile(r"\(anonymous namespace\)::|\b\w+(::|\.(?=\w))")
_INNERMOST_ARGUMENTS = re.compile(r"<[^<>]*>")
_BY_ADDRESS = re.compile(r"(.+)\+0x[0-9a-f]+")
_MAX_NESTING = 16


class _Renamed(Function):
    plain: Function


def plain(function: Function) -> Function:
    """Returns the function as the profile had it."""
    return function.plain if isinstance(function, _Renamed) else function


class UniqueNames:
    """Learns the functions of one or more profiles, and then renames them."""

    def __init__(self) -> None:
        self._entries: dict[str, set[FunctionEntry]] = defaultdict(set)
        self._renamed: dict[FunctionEntry, Function] = {}
        self._names: set[str] = set()  # the plain names of the renamed entries

    @classmethod
    def of(cls, *sides: Profile) -> "UniqueNames":
        """A saved difference counts as two sides."""
        return cls.among(*[locations_of(part) for side in sides for part in _sides_of(side)])

    @classmethod
    def among(cls, *sides: Iterable[Location]) -> "UniqueNames":
        """Learns only the functions that may be renamed, so the result must learn no more."""
        by_side = [functions_of(locations) for locations in sides]
        wanted: set[str] = set()
        for by_mapping in by_side:
            functions = [plain(each) for group in by_mapping.values() for each in group]
            counts = Counter(map(source_name, functions))
            wanted.update([name for name, count in counts.items() if count > 1])
            wanted.update(counts.keys() - {function.name for function in functions})  # clones
            wanted.update(filter(_BY_ADDRESS.fullmatch, counts) if sides[1:] else ())
        names = cls()
        names._learn(
            {
                _entry(function, mapping, side)
                for side, by_mapping in enumerate(by_side if wanted else ())
                for mapping, group in by_mapping.items()
                for function in group
                if source_name(plain(function)) in wanted
            }
        )
        names._join_stripped()
        return names

    def __len__(self) -> int:
        return len(self._entries)

    def learn(self, locations: Iterable[Location]) -> dict[str, str]:
        """Adds functions. Returns the new name of each known function whose name has changed."""
        groups = functions_of(locations).items()
        return self._learn(
            {_entry(each, mapping, 0) for mapping, group in groups for each in group}
        )

    def _learn(self, entries: set[FunctionEntry]) -> dict[str, str]:
        earlier: dict[str, list[FunctionEntry]] = {}
        for entry in entries:
            name = source_name(entry.function)
            if entry not in (known := self._entries[name]):
                if name not in earlier and (known or name != entry.function.name):
                    earlier[name] = list(known)
                known.add(entry)
        parameters = self._parameters(earlier)
        changes = {}
        for name, old in earlier.items():
            before = {entry: self._function(entry).name for entry in sorted(old)}
            for entry, unique in _unique_names(name, self._entries[name], parameters):
                self._rename(entry, unique)
            for entry, was in before.items():
                if (unique := self._function(entry).name) != was:
                    changes[was] = unique
        return changes

    def keep_only(self, names: Container[str]) -> None:
        for name, entries in list(self._entries.items()):
            if not any(self._function(entry).name in names for entry in entries):
                for entry in self._entries.pop(name):
                    self._renamed.pop(entry, None)
        self._names = {entry.function.name for entry in self._renamed}

    def renamed(self, locations: Collection[Location], side: int = 0) -> dict[Location, Location]:
        """Returns replacements for the locations whose names change."""
        if not self._renamed:
            return {}
        affected = _locations_with(locations, lambda function: plain(function).name in self._names)
        return {
            at: _with_functions(
                at, [self._function(_entry(each, at.mapping, side)) for each in _functions_at(at)]
            )
            for at in affected
        }

    def applied(self, profile: Profile, side: int = 0) -> Profile:
        if not self._renamed:
            return profile
        parts = [
            with_locations(part, self.renamed(locations_of(part), number))
            for number, part in enumerate(_sides_of(profile), side)
        ]
        return profile._replace(samples=[sample for part in parts for sample in part.samples])

    def _join_stripped(self) -> None:
        """Addresses differ between builds, so unnamed functions are compared by file."""
        by_file: dict[str, list[FunctionEntry]] = defaultdict(list)
        for name, entries in self._entries.items():
            if match := _BY_ADDRESS.fullmatch(name):
                by_file[match[1]] += [each for each in entries if not each.function.system_name]
        for file, unnamed in by_file.items():
            now, base = ({e.build_id for e in unnamed if e.side == side} for side in (0, 1))
            for entry in unnamed if now and base and now != base else ():
                self._rename(entry, f"[unnamed in {file}]")

    def _function(self, entry: FunctionEntry) -> Function:
        return self._renamed.get(entry, entry.function)

    def _rename(self, entry: FunctionEntry, name: str) -> None:
        if name == entry.function.name:
            self._renamed.pop(entry, None)
        else:
            function = self._renamed[entry] = _Renamed(name, *entry.function[1:])
            function.plain = entry.function
            self._names.add(entry.function.name)

    def _parameters(self, names: Iterable[str]) -> dict[str, str]:
        """Maps symbols to parameter lists, for the names that have several symbols."""
        mangled: set[str] = set()
        demangled: dict[str, str] = {}
        for name in names:
            symbols = {entry.function.system_name for entry in self._entries[name]}
            if len(symbols) > 1:
                mangled |= symbols
                demangled |= {s: s[len(name) :] for s in symbols if s.startswith(f"{name}(")}
        return parameters_of(mangled) | demangled


def with_unique_names(profile: Profile) -> Profile:
    return UniqueNames.of(profile).applied(profile)


def with_plain_names(profile: Profile) -> Profile:
    renamed = _locations_with(locations_of(profile), lambda each: isinstance(each, _Renamed))
    restored = {at: _with_functions(at, map(plain, _functions_at(at))) for at in renamed}
    return with_locations(profile, restored)


def possible_names(entry: FunctionEntry) -> set[str]:
    """Returns every unique name that the function could get."""
    function = entry.function
    [identity] = identities([entry], parameters_of([function.system_name]))
    listed, path = identity.parameters, _path_of(identity)
    tails = {tail(path, depth) for depth in range(_MAX_NESTING)}
    places = ["", *(f" ({each}{line})" for each in tails for line in ("", f":{identity.line}"))]
    lists = ("", listed, _brief(listed), _briefest(listed))
    return {function.name + each + place for each in lists for place in places}


def _sides_of(profile: Profile) -> list[Profile]:
    if not is_difference(profile):
        return [profile]
    return [
        profile._replace(samples=[each for each in profile.samples if is_of_base(each) == is_base])
        for is_base in (False, True)
    ]


def _functions_at(location: Location) -> list[Function]:
    return [location.function, *[line.function for line in location.inlined]]


def _locations_with(
    locations: Collection[Location], is_wanted: Callable[[Function], bool]
) -> set[Location]:
    groups = functions_of(locations).values()
    return locations_in(locations, {each for group in groups for each in group if is_wanted(each)})


def _entry(function: Function, mapping: Mapping | None, side: int) -> FunctionEntry:
    binary, build_id = (mapping.path, mapping.build_id) if mapping else ("", "")
    return FunctionEntry(plain(function), binary, build_id, side)


def _with_functions(location: Location, functions: Iterable[Function]) -> Location:
    outer, *inner = functions
    inlined = tuple(map(Line, inner, [line.number for line in location.inlined]))
    return Location(outer, location.mapping, location.address, location.line, inlined)


def _unique_names(
    name: str, entries: set[FunctionEntry], parameters: dict[str, str]
) -> Iterator[tuple[FunctionEntry, str]]:
    functions = (
        identities(entries, parameters) if len(entries) > len({e.side for e in entries}) else []
    )
    if len(functions) < 2:
        yield from ((entry, name) for entry in entries)
        return
    lists = {each.parameters for each in functions} - {""}
    shortened = _shortest(lists, (_briefest, _brief)) if len(lists) > 1 else {}
    by_parameters: dict[str, list[FunctionIdentity]] = defaultdict(list)
    for each in functions:
        by_parameters[shortened.get(each.parameters, "")].append(each)
    for listed, group in by_parameters.items():
        places = _places(group) if group[1:] or not listed else {}
        for each in group:
            suffix = listed + (f" ({places[each]})" if places.get(each) else "")
            yield from ((entry, name + suffix) for entry in each.entries)


def _places(functions: list[FunctionIdentity]) -> dict[FunctionIdentity, str]:
    paths = {each: _path_of(each) for each in functions}
    depths = range(1, max(path.count("/") for path in paths.values()) + 1)
    forms = [lambda path, depth=depth: tail(path, depth) for depth in depths[:_MAX_NESTING]]
    tails, counts = _shortest(set(paths.values()), forms), Counter(paths.values())
    return {
        each: tails[path] + (f":{each.line}" if counts[path] > 1 and each.line else "")
        for each, path in paths.items()
    }


def _path_of(function: FunctionIdentity) -> str:
    first = function.entries[0]
    binary = "kernel" if first.binary == KERNEL_PATH else first.binary
    return function.unit or first.function.file or binary


def _shortest(texts: set[str], forms: Iterable[Callable[[str], str]]) -> dict[str, str]:
    """Maps each text to the first of its forms that no other text shares."""
    chosen: dict[str, str] = {}
    for form in forms:
        shaped = {text: form(text) for text in texts}
        counts = Counter(shaped.values())
        chosen = {text: short for text, short in shaped.items() if counts[short] == 1} | chosen
    return {text: chosen.get(text, text) for text in texts}


def _brief(parameters: str) -> str:
    return _QUALIFIERS.sub("", _STRING.sub("string", parameters))


def _briefest(parameters: str) -> str:
    text = _brief(parameters)
    for _ in range(_MAX_NESTING):
        text = _INNERMOST_ARGUMENTS.sub("", text)
    return text


def encode_file(profile: Profile, path: str) -> Iterator[bytes]:
    """Encodes by the path's ending. Formats other than pprof need unique names."""
    if format_of(path) != "pprof":
        profile = with_unique_names(profile)
    return encoder_for(path)(profile)


def encode_file_as_shown(profile: Profile, path: str) -> Iterator[bytes]:
    """Like `encode_file`, but keeps the unique names that the profile has from before filtering."""
    if format_of(path) == "pprof":
        profile = with_plain_names(profile)
    return encoder_for(path)(profile)
