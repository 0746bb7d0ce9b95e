"""The writers of flame graphs (html.py, svg.py) and of speedscope's format."""
