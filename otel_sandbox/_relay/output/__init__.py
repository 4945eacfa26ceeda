"""The way of a workload's bytes, from a pipe to the container log and the journal."""
