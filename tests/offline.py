"""A plugin that keeps tests away from the debuginfod servers and proxies of their environment."""

import os

for name in [name for name in os.environ if name.startswith("DEBUGINFOD_")]:
    del os.environ[name]
os.environ["no_proxy"] = ",".join(
    filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"])
)
