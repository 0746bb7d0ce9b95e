"""Any JIT compiler that writes a perf map or a jitdump. Start with `runtime`.

`formats` parses the files into a `code_table`. A `dialect` interprets one compiler's names and
frames; V8 and .NET have their own. `live_files` opens the files of running processes.
`unknown_code` unwinds code that no file lists, and `moved_text` recognizes what is no JIT's.
"""
