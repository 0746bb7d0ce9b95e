"""The only stage that talks to the kernel: it yields events in time order."""
