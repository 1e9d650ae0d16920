"""The papers' figures at the papers' size, and the control runs that chose their recipes."""
