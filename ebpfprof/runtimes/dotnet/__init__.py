""".NET 8 to 10. Start with `runtime`, a dialect of `runtimes.jit`.

`frames` decodes prologues and epilogues. `diagnostics` implements --ask-dotnet.
"""
