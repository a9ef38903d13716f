"""The callbacks that users opt into."""
