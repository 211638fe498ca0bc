"""Ways in from other libraries and formats, and out to them."""
