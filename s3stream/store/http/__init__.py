"""A small HTTP/1.1 client for GETs: keep-alive connections, DNS, proxies and TLS."""
