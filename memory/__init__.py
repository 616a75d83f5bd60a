"""Data types, layouts, descriptors and storage, and adapters for array libraries. It knows no operation."""
