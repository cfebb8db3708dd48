"""Measures Quire beside its peers, on one machine and in one run. Start it with `bench/run`.

A module in `workloads` makes rows of the table, and a module in `systems` drives one database.
No time is reported for work whose answer was wrong.
"""
