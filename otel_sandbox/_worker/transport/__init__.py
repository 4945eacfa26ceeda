"""A worker's link to its relay."""
