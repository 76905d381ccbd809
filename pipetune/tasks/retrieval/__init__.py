"""What embedders and re-rankers share: embedding texts, searching passages, and measuring a search."""
