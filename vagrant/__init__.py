"""Builds, caches and boots QEMU guests. What differs between CPUs is in arch/*/guest.toml.

Start at boot.py. It needs a kernel and a root folder (system.py), which are made from Debian's
packages (debian.py), and the checkout's ebpfprof (product.py).
"""
