"""Read a data file as people save it, or say what stands in the way."""
