"""What a quantized model means, and what its roundings cost."""
