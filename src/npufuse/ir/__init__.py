"""The intermediate forms that ops, the scheduler and the backends share. Nothing here imports torch."""
