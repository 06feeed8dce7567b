"""Reading and writing files: records, folders and buckets, and DuckDB over Parquet."""
