"""Hosts, devices, their coordinates and links, and the meshes that lie over them."""
