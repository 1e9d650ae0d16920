"""The baselines in the tables of the BiAT and TSC papers, one module for each paper."""
