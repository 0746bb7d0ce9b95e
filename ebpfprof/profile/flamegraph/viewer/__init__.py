"""The page, styles and scripts that html.py joins into one file."""
