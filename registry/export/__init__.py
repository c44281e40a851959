"""From specs, which list the kernels that somebody wants, to PTX files, a manifest and a C header."""
