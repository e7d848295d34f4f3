"""A model in llama.cpp's terms: its metadata, its vocabulary, and its tensors' names and order."""
