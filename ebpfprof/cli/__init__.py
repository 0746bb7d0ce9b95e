"""The command line, which only parses and prints. Start at main.py.

Each command in commands.py is a module here. They share the options in arguments.py and
sampling.py, and the output in terminal.py, summary.py, output_files.py and results.py.
"""
