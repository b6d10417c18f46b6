"""The dispatch mode, and the queue of the calls that it has put off."""
