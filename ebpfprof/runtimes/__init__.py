"""Language runtimes. Each is a module or a package with a function `recognise`; see `signs`."""
