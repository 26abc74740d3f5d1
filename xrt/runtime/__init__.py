"""The client through which stages reach devices."""
