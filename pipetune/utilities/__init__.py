"""Errors, the terminal, atomic files and the Hub."""
