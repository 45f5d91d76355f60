"""The skeleton of a plugin."""
