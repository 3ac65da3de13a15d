"""The results folder: a manifest, and Parquet parts that are written atomically."""
