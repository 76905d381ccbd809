"""Text in, text out, with T5."""
