"""Lists of kernels that ship with ptxgen. `docs/specs.md` describes the format."""
