"""Parley on Ray Serve. Serve places, routes and drains; audio and tokens bypass it on the link."""
