"""A run from start to end: it joins a task to a back end, and keeps the run folder."""
