"""HotSpot, the JVM of OpenJDK 17, 21 and 25. Start with `runtime`, and then `frames`.

Reading the JVM: `layout` (structure offsets), `memory` (reads, and when they are stale), `vm`,
`code_cache` and `methods`. Unwinding: `frames`, with `pc_cache` for compiled code and stubs,
`interpreter` for interpreted code, and `rules`. Decoding: `machine_code`, `loops`.
"""
