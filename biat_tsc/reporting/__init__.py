"""A run's HTML report and its SVG figures."""
