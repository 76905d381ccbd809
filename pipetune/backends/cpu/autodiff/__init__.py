"""Reverse-mode differentiation: one tape and one table of rules, over NumPy's arrays or over recorded ones."""
