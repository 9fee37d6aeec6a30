"""Changes after which compiled code must still agree with eager."""
