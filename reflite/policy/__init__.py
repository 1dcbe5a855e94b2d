"""How far apart two results may be. Nothing outside this folder reads a bound."""
