"""How each function of `ptxgen.ops` chooses its kernel."""
