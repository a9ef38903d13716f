"""The checkpoint format and its storage. It knows pieces, not backends."""
