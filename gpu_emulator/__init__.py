"""What the GPU delegates do with a model: their decisions and their float16 arithmetic."""
