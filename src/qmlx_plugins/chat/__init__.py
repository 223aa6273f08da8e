"""Parses chat requests, matches them to conversations, and compares consecutive turns."""
