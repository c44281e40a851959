"""Lists of kernels that ship with ptxgen. `docs/reference/files.md` describes the format."""
