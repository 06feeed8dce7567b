# A local Dagster instance. capprov copies these settings to <root>/dagster/ when it first runs there.
telemetry:
  enabled: false
nux:
  enabled: false
concurrency:
  runs:
    max_concurrent_runs: 1 # each run loads its own copy of the model
run_monitoring:
  enabled: true
  free_slots_after_run_end_seconds: 60
retention:
  sensor:
    purge_after_days: 7
