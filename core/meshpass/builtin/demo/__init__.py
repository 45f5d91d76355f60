"""A first run, on the laptop's cores."""
