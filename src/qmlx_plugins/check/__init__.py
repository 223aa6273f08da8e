"""`qmlx-plugins check`, and the small model and server driver that tests and benchmarks share."""
