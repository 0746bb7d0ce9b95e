import sys

from ebpfprof.cli.main import main

sys.exit(main())
