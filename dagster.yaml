# For plain `dagster dev`. `histo serve` writes its own into the study.
telemetry:
  enabled: false
