"""From a call to something that can run, and the caches that spare that work."""
