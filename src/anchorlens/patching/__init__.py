"""The experiments that are added to a finished run on request, one a file."""
