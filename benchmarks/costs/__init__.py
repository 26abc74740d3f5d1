"""The measures of pod_time.py. Each module prints its rows."""
