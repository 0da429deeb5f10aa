"""Turn a step into a graph of tensor operations, and the Python effects that go with it."""
