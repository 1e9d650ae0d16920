"""Target annotations: their store, merging, label correction, query selection and audit."""
