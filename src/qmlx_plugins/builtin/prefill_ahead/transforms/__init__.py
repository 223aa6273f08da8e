"""Rules by which a client resends a known history in another form, and how each is learned."""
