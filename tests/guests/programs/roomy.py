"""ebpfprof with a ring that holds a whole recording: under emulation, unwinding lags by seconds."""

import sys

from ebpfprof.capture import programs
from ebpfprof.cli.main import main

programs._MIN_RING_BYTES *= 4
sys.exit(main())
