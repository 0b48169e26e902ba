"""Reading tables from CSV files, Parquet files and workbooks."""
