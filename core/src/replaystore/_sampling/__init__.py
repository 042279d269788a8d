"""Samplers, and the structures that they keep up to date beside a storage."""
