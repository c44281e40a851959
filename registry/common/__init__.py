"""What several families share: the parameters of rows and strides, indices, and rounding sizes."""
