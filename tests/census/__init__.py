"""Whole families of models and operators, each against one plain PyTorch process. docs/testing.md has the counts."""
