"""Splits a batch over replicas of a module."""
