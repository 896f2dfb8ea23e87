"""Generated logs, stand-ins and drivers that the tests share. The benchmarks borrow some."""
