"""What is stale, from the files, the records and the settings. No slide is opened."""
