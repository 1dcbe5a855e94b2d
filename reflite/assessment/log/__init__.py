"""What an error log claims, and what follows from that."""
