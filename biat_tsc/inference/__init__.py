"""The classifier, its inputs and predictions, its serialization and its export."""
