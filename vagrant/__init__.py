"""Builds, caches and boots QEMU guests. What differs between CPUs is in arch/*/guest.toml."""
