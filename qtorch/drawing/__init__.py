"""Diagrams of circuits, as text and as Matplotlib figures."""
