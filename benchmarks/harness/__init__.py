"""What the benchmarks share: workloads, model files, servers, peers and the method of measuring."""
