"""The fields that each task needs, and the binding of a table's rows to them. Nothing here guesses."""
