"""Data types, layouts, descriptors and storage. Knows no operation."""
