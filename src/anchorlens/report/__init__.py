"""What people read: the report, the summary, warnings, and text for papers."""
