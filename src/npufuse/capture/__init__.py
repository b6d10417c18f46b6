"""The dispatch mode, its queue of pending calls, and the flush."""
