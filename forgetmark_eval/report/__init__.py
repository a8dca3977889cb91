"""The one report writer."""
