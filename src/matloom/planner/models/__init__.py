"""Models, from names, files and sizes to exact parameter counts."""
