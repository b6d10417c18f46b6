"""The two entrances, which both feed calls to one graph: the dispatch mode, and `torch.compile`."""
