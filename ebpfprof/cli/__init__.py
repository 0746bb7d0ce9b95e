"""The command line: a module per command, and one place where errors become messages."""
