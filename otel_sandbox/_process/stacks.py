from otel_sandbox._process import snapshots  # MOVED

is_installed, is_forbidden = snapshots.has_stack_reader, snapshots.are_stacks_forbidden
