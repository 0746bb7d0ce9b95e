"""Ruby (CRuby) from 3.1 on.

bpf/ruby.h lists a fiber's control frames, and `remote` does so for a blocked thread. `objects`
names them, with the offsets of `layout`. `yjit` unwinds the JIT's native frames.
"""
