"""The simulator made of plain torch operations. It runs on any device, and is the reference."""
