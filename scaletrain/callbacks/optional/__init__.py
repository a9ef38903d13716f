"""The callbacks that users opt into. They use nothing but the public trainer."""
