"""What the text of `data.sql` says about its columns. Nothing here needs Spark."""
