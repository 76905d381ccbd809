"""From the bytes of a file to a `Table` of text cells, whatever its format."""
