"""One file per detector. Each has `METHODS`, a dict of name to `Method`, and is found by the registry."""
