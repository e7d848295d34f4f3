"""Many rows: unpack a tile that fits the cache, and hand it to the platform's dot."""
