"""Reserves hosts and keeps a gang of actors on them. The only user of Ray."""
