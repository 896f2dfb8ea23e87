"""What a feature means. Spark's tasks and the scorer both run this code."""
