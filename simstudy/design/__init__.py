"""Design files to validated cells, with their seeds and fingerprints."""
