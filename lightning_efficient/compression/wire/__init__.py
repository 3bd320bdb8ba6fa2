"""What travels between ranks: its format, its transport, and the count of its bytes."""
