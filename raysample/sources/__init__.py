"""Rows by index: sequences, Arrow tables, Parquet files and Ray Datasets."""
