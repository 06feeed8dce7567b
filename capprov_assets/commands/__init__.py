"""The commands of the `capprov` program. Each imports what is slow to load only when it runs."""
