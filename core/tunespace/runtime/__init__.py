"""What a user gets back and calls: the best record of a workload, its kernel, and an exported model."""
