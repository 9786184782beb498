"""The mathematics of `curate`: near-duplicates, outliers and balanced samples."""
