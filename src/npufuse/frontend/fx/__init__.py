"""The second entrance: `torch.compile(model, backend="npufuse")`.

Dynamo and AOTAutograd hand over graphs of aten ops. The first call at each size runs a graph op by op, through the same
signatures, scheduler and kernels as a block, and records what ran. Later calls replay that record.
"""
