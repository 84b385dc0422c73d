"""What the test suite, `verify`, `tune` and `bench` share: calls as data, random inputs and worker processes."""
