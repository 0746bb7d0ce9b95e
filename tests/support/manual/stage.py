# FORWARD MODULE support.manual.sandbox
from support.manual.sandbox import HOME as HOME  # FORWARD  # noqa  # fmt: skip  # isort: skip
from support.manual.sandbox import HOSTS as HOSTS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from support.manual.sandbox import USER as USER  # FORWARD  # noqa  # fmt: skip  # isort: skip
from support.manual.sandbox import _PATH as _PATH  # FORWARD  # noqa  # fmt: skip  # isort: skip
from support.manual.sandbox import _OWN_FOLDERS as _OWN_FOLDERS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from support.manual.sandbox import _SIOCSIFFLAGS as _SIOCSIFFLAGS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from support.manual.sandbox import _IFF_UP as _IFF_UP  # FORWARD  # noqa  # fmt: skip  # isort: skip
from support.manual.sandbox import Stage as Stage  # FORWARD  # noqa  # fmt: skip  # isort: skip
