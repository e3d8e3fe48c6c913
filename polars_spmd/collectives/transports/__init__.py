"""The only code that knows how bytes move between ranks."""
