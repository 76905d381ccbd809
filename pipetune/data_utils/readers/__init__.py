"""From a file and its `ReadSpec` to a table of typed values. Nothing here guesses."""
