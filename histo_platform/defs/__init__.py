"""How Dagster reaches the pipeline: assets, jobs, sensors and the schedule."""
