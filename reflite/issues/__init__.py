"""What can be wrong: the rules, their effects, and the one record of a fault."""
