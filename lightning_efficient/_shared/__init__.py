"""What more than one piece needs. It imports none of them."""
