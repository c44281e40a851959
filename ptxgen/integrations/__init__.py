"""ptxgen inside other runtimes. Importing one of these packages registers it with its runtime."""
