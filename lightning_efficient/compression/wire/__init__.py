"""What travels between ranks: the format of a message, and where its entries lie."""
