"""Mixed precision with a dynamic loss scale and exact accounting of skipped steps."""
