"""Ascend C for Atlas A2 and A3, on a device or on the host simulator."""
