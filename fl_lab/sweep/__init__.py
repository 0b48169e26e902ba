"""`fedkeel sweep`: many local runs, and a table of them."""
