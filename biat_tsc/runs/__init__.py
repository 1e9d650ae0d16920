"""The files of a run: its directory and metadata, resume checks, archive and migration."""
