"""A compiled step and its estimate, for people: as plain data, as tables and as a page."""
