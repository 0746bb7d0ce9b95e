"""HotSpot, the JVM of OpenJDK 8 and later. Start with `runtime`, and then `frames`.

Reading the JVM: `layout` (structure offsets), `checks`, `memory` (reads, and when they are stale),
`vm`, `code_cache` and `methods`. Unwinding: `frames`, with `pc_cache` for compiled code and stubs,
`interpreter` for interpreted code, and `rules`. Decoding: `cpu`, which `x86_64` and `arm64`
implement, and `loops`.
"""
