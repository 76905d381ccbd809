"""Where a model runs. Nothing here knows a task."""
