"""The adapters for the supported servers (hosts). Importing this package patches nothing."""
