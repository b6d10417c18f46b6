"""Code generators and launchers, one package per kind of hardware."""
