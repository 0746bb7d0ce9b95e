# FORWARD MODULE fuzz.mutations
from fuzz.mutations import _BITS as _BITS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from fuzz.mutations import _TOKEN as _TOKEN  # FORWARD  # noqa  # fmt: skip  # isort: skip
from fuzz.mutations import _ODD_TEXTS as _ODD_TEXTS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from fuzz.mutations import number as number  # FORWARD  # noqa  # fmt: skip  # isort: skip
from fuzz.mutations import word as word  # FORWARD  # noqa  # fmt: skip  # isort: skip
from fuzz.mutations import leb128 as leb128  # FORWARD  # noqa  # fmt: skip  # isort: skip
from fuzz.mutations import how_many as how_many  # FORWARD  # noqa  # fmt: skip  # isort: skip
from fuzz.mutations import overwritten as overwritten  # FORWARD  # noqa  # fmt: skip  # isort: skip
from fuzz.mutations import _replacement as _replacement  # FORWARD  # noqa  # fmt: skip  # isort: skip
from fuzz.mutations import mangled as mangled  # FORWARD  # noqa  # fmt: skip  # isort: skip
from fuzz.mutations import reworded as reworded  # FORWARD  # noqa  # fmt: skip  # isort: skip
from fuzz.mutations import rearranged as rearranged  # FORWARD  # noqa  # fmt: skip  # isort: skip
from fuzz.mutations import with_other_values as with_other_values  # FORWARD  # noqa  # fmt: skip  # isort: skip
