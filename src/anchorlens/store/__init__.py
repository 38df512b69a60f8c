"""The run folder: results, and the cache that lets a run carry on."""
