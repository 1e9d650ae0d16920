"""Configuration: defaults, the papers' protocols, presets, overrides and validation."""
