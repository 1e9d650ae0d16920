"""Pure array functions that the labelers, models and methods share."""
