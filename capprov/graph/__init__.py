"""The engine: what a stage declares, the addresses that follow, and what is built next. It names no stage."""
