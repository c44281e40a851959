"""The named matmuls. Each module has a dataclass of users' parameters, whose `matmul` says what they mean."""
