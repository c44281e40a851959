"""Parameters and addressing that several families share: rows, strides and indices."""
