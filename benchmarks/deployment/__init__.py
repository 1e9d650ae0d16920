"""Measures new images, zero-shot and source-free adaptation, drift and exports."""
