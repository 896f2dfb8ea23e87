"""report.html: what a run achieved, what its data was like, and what its model learned."""
