"""A fleet's windows in ClickHouse, in SQL that version 18.16 and today's both understand."""
