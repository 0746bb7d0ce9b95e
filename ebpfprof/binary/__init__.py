"""Reading ELF files: headers, call frame tables, symbols, PLTs and debug files."""
