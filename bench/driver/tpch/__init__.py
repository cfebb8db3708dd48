"""Tables, data and queries derived from TPC-H. Results are not comparable with published TPC-H results."""
