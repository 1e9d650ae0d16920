"""Feature extraction: encoders, the feature cache, feature tables and training batches."""
