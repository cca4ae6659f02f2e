"""`optimize`: one driver, and a file for each method."""
