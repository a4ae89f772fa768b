"""The store for Google Cloud Storage, Azure, Hugging Face and plain web servers, over our own HTTP client."""
