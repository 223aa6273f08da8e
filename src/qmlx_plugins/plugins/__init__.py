"""The hook specifications, and the loading and isolation of plugins."""
