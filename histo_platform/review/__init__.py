"""The review app: pages over `browsing`, and edits through `pipeline.labelling`."""
