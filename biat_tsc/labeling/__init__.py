"""Interactive labeling of a finished run: query selection, the labeling page, and sorting."""
