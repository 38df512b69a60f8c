"""The one door to the model: passes go in, and each takes the fastest route that can express it."""
