"""Turns one aten call into IR: the table of declared ops, eager's inference rules, and the gates."""
