"""The Dagster graph and the command line."""
