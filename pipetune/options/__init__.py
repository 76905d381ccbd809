"""The option models, config files and flags."""
